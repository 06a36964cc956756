#include "intercept/operands/loaded_code.h"

#include <thread>

#include "base/exemption.h"
#include "driver/call_params.h"
#include "driver/driver.h"
#include "intercept/hook.h"

namespace oversub {
namespace {

// The cubin that this thread has loaded last, since its call began.
constinit thread_local std::optional<std::uint32_t> t_new_cubin;

}  // namespace

LoadedCode& LoadedCode::instance() {
  static LoadedCode& code = *new LoadedCode;
  return code;
}

void LoadedCode::observe_calls() {
  const auto begin = [](auto&, auto&) { t_new_cubin.reset(); };
  const auto module = [](auto& call, auto& p) {
    if (call.result == CUDA_SUCCESS) instance().claim_new_cubin(*p.module);
  };
  const auto library = [](auto& call, auto& p) {
    if (call.result == CUDA_SUCCESS) instance().claim_new_cubin(*p.library);
  };
  OVERSUB_OBSERVE(cuModuleLoad, begin, module);
  OVERSUB_OBSERVE(cuModuleLoadData, begin, module);
  OVERSUB_OBSERVE(cuModuleLoadDataEx, begin, module);
  OVERSUB_OBSERVE(cuModuleLoadFatBinary, begin, module);
  OVERSUB_OBSERVE(cuLibraryLoadData, begin, library);
  OVERSUB_OBSERVE(cuLibraryLoadFromFile, begin, library);

  // With lazy loading, any of these may load the cubin.
  const auto of_module = [](auto& call, auto& p) {
    if (call.result == CUDA_SUCCESS) instance().note_function(*p.hfunc, p.hmod, p.name);
  };
  const auto of_library = [](auto& call, auto& p) {
    if (call.result == CUDA_SUCCESS) instance().add_handle(*p.pKernel, {p.name, p.library});
  };
  const auto of_kernel = [](auto& call, auto& p) {
    if (call.result == CUDA_SUCCESS)
      instance().add_handle(*p.pFunc, instance().origin_of(p.kernel));
  };
  const auto module_of_library = [](auto& call, auto& p) {
    if (call.result == CUDA_SUCCESS) instance().add_handle(*p.pMod, {"", p.library});
  };
  OVERSUB_OBSERVE(cuModuleGetFunction, begin, of_module);
  OVERSUB_OBSERVE(cuLibraryGetKernel, begin, of_library);
  OVERSUB_OBSERVE(cuKernelGetFunction, begin, of_kernel);
  OVERSUB_OBSERVE(cuLibraryGetModule, begin, module_of_library);

  const auto unload_module = [](auto&, auto& p) { instance().forget(p.hmod); };
  const auto unload_library = [](auto&, auto& p) { instance().forget(p.library); };
  OVERSUB_OBSERVE(cuModuleUnload, unload_module, nullptr);
  OVERSUB_OBSERVE(cuLibraryUnload, unload_library, nullptr);
}

void LoadedCode::note_module(ModuleData::Event event, const ModuleData::Module& module) {
  if (event == ModuleData::kUnloading) {
    const std::lock_guard lock(mutex_);
    cubins_.erase(module.id);
  } else if (module.cubin) {
    KernelsByName kernels = read_cubin({module.cubin, module.cubin_size});
    const std::lock_guard lock(mutex_);
    cubins_[module.id] = {std::move(kernels)};
    t_new_cubin = module.id;
  }
}

void LoadedCode::declare(CUfunction function, const char* name,
                         std::span<const std::size_t> sizes) {
  const std::lock_guard lock(mutex_);
  handles_[function] = {name, nullptr, ParameterSizes(sizes.begin(), sizes.end())};
}

void LoadedCode::note_function(CUfunction function, CUmodule module, const char* name) {
  const void* library = origin_of(module).owner;
  add_handle(function, {name, library ? library : module});
}

void LoadedCode::claim_new_cubin(const void* owner) {
  const auto id = std::exchange(t_new_cubin, std::nullopt);
  const std::lock_guard lock(mutex_);
  handles_.erase(owner);  // Of a module that went unseen, with its context.
  if (const auto cubin = id ? cubins_.find(*id) : cubins_.end(); cubin != cubins_.end())
    cubin->second.owner = owner;
}

void LoadedCode::add_handle(const void* handle, Handle origin) {
  if (t_new_cubin) claim_new_cubin(origin.owner);
  const std::lock_guard lock(mutex_);
  handles_[handle] = std::move(origin);
}

LoadedCode::Handle LoadedCode::origin_of(const void* handle) {
  const std::lock_guard lock(mutex_);
  const auto found = handles_.find(handle);
  return found == handles_.end() ? Handle{} : found->second;
}

void LoadedCode::forget(const void* owner) {
  const std::lock_guard lock(mutex_);
  std::erase_if(handles_, [&](const auto& each) { return each.second.owner == owner; });
}

// A library's cubin may be loaded only by the launch, which is too late. The thread is because
// CUPTI does not promise callbacks inside a callback.
void LoadedCode::load(CUkernel kernel) {
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  std::thread([&] {
    exempt_this_thread();
    const OwnCalls own;
    driver().cuCtxSetCurrent(context);
    // A graph names the kernel by this handle.
    if (CUfunction function; driver().cuKernelGetFunction(&function, kernel) == CUDA_SUCCESS)
      add_handle(function, origin_of(kernel));
  }).join();
}

// From its owner's cubin, or else from those of no known owner, if they all agree.
std::optional<ParameterSizes> LoadedCode::sizes_of(const Handle& origin) {
  if (origin.declared) return origin.declared;
  const std::lock_guard lock(mutex_);
  const ParameterSizes* sizes = nullptr;
  bool is_ambiguous = false;
  for (const auto& [id, cubin] : cubins_) {
    if (origin.owner && cubin.owner && cubin.owner != origin.owner) continue;
    const auto kernel = cubin.kernels.find(origin.name);
    if (kernel == cubin.kernels.end()) continue;
    if (origin.owner && cubin.owner) return kernel->second;
    is_ambiguous |= sizes && *sizes != kernel->second;
    sizes = &kernel->second;
  }
  // Its own cubin may have come before oversub did. Only a C++ name fixes the parameters.
  const bool may_be_namesake = !origin.owner && !has_seen_all_ && !origin.name.starts_with("_Z");
  if (!sizes || is_ambiguous || may_be_namesake) return std::nullopt;
  return *sizes;
}

Signature LoadedCode::signature_of(CUfunction handle, const char* launched_as) {
  Handle origin = origin_of(handle);
  if (launched_as && origin.name != launched_as) {
    origin = {launched_as};
    t_new_cubin.reset();
    add_handle(handle, origin);
  }
  CUmodule module = nullptr;
  const bool is_function = driver().cuFuncGetModule(&module, handle) == CUDA_SUCCESS;
  if (!is_function) load(reinterpret_cast<CUkernel>(handle));
  return {origin.name, sizes_of(origin), is_function ? module : origin.owner, is_function};
}

}  // namespace oversub
