// Modules, libraries, and launches of their functions.
#include "api/call.h"
#include "model/capture.h"
#include "model/module.h"

namespace sim {
namespace {

void load_if_need_be(Module& module) {
  static uint32_t last_id;
  if (module.id != 0) return;
  module.id = ++last_id;
  queue_module_event(kModuleLoaded, module);
}

void load_code_of(auto handle) {
  load_if_need_be(static_cast<Module&>(*object<Function>(handle)->module));
}

// A library's kernels belong to no context, so `owner` is null for it.
std::shared_ptr<Module> load_module(const void* image, Context* owner) {
  require(image);
  auto module = std::make_shared<Module>();
  module->owner = owner;
  for (Function& parsed : parse_ptx(static_cast<const char*>(image))) {
    parsed.module = module.get();
    auto twin = twins().find(parsed.name);
    if (twin == twins().end()) not_modelled("kernel " + parsed.name + ", which has no twin");
    parsed.twin = twin->second;
    parsed.owner = owner;
    if (!owner) {
      parsed.as_function = std::make_shared<Function>(parsed);
      parsed.is_kernel = true;
    }
    module->functions.push_back(std::make_shared<Function>(parsed));
  }
  if (owner) load_if_need_be(*module);
  return module;
}

void unload_module(std::shared_ptr<Module> module) {
  if (module->id != 0) queue_module_event(kModuleUnloading, *module);
  for (auto& function : module->functions) {
    if (function->as_function) withdraw(*function->as_function);
    withdraw(*function);
  }
  withdraw(*module);
}

std::shared_ptr<Function> function_named(const Module& module, const char* name) {
  require(name);
  for (auto& function : module.functions) {
    if (function->name == name) return function;
  }
  throw Error{CUDA_ERROR_NOT_FOUND};
}

// Launches take either kind of handle; every other call takes only its own.
const Function& function_of(auto handle) {
  auto function = object<Function>(handle);
  require(function->is_kernel == std::is_same_v<decltype(handle), CUkernel>,
          CUDA_ERROR_INVALID_HANDLE);
  return *function;
}

void report_parameter(const Function& function, size_t index, size_t* offset, size_t* size) {
  require(index < function.parameters.size());
  out(offset) = function.parameters[index].offset;
  if (size) *size = function.parameters[index].size;
}

int function_attribute(const Function& function, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      return function.shared_bytes;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      return 16;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
      return function.local_bytes;
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES:
      return 0;
    default:
      not_modelled("function attribute " + std::to_string(attribute));
  }
}

}  // namespace

SIM_CALL(cuModuleLoadData, kContext, module, image) {
  out(module) = publish<CUmodule>(load_module(image, &current_context()));
}

SIM_CALL(cuModuleUnload, kContext, hmod) { unload_module(object<Module>(hmod)); }

SIM_CALL(cuModuleGetFunction, kContext, hfunc, hmod, name) {
  out(hfunc) = publish<CUfunction>(function_named(*object<Module>(hmod), name));
}

SIM_CALL(cuLibraryLoadData, kInit, library, code, jitOptions, jitOptionsValues, numJitOptions,
         libraryOptions, libraryOptionValues, numLibraryOptions) {
  out(library) = publish<CUlibrary>(load_module(code, nullptr));
}

SIM_CALL(cuLibraryUnload, kInit, library) { unload_module(object<Module>(library)); }

SIM_CALL(cuLibraryGetKernel, kInit, pKernel, library, name) {
  auto kernel = function_named(*object<Module>(library), name);
  require(kernel->is_kernel, CUDA_ERROR_INVALID_HANDLE);
  publish<CUfunction>(kernel->as_function);
  out(pKernel) = publish<CUkernel>(kernel);
}

SIM_CALL(cuKernelGetFunction, kContext, pFunc, kernel) {
  out(pFunc) = publish<CUfunction>(function_of(kernel).as_function);
  load_code_of(kernel);
}

SIM_CALL(cuFuncGetModule, kInit, hmod, hfunc) {
  out(hmod) = reinterpret_cast<CUmodule>(function_of(hfunc).module);
}

SIM_CALL_SINCE(12050, cuKernelGetLibrary, kInit, pLib, kernel) {
  out(pLib) = reinterpret_cast<CUlibrary>(function_of(kernel).module);
}

SIM_CALL_SINCE(12030, cuFuncGetName, kInit, name, hfunc) {
  out(name) = function_of(hfunc).name.c_str();
}

SIM_CALL_SINCE(12030, cuKernelGetName, kInit, name, hfunc) {
  out(name) = function_of(hfunc).name.c_str();
}

SIM_CALL_SINCE(12040, cuFuncGetParamInfo, kInit, func, paramIndex, paramOffset, paramSize) {
  report_parameter(function_of(func), paramIndex, paramOffset, paramSize);
}

SIM_CALL_SINCE(12040, cuKernelGetParamInfo, kInit, kernel, paramIndex, paramOffset, paramSize) {
  report_parameter(function_of(kernel), paramIndex, paramOffset, paramSize);
}

SIM_CALL(cuFuncGetAttribute, kContext, pi, attrib, hfunc) {
  out(pi) = function_attribute(function_of(hfunc), attrib);
}

SIM_CALL(cuKernelGetAttribute, kInit, pi, attrib, kernel, dev) {
  require_device(dev);
  out(pi) = function_attribute(function_of(kernel), attrib);
}

SIM_STREAM_CALL(cuLaunchKernel, _ptsz, f, gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY,
                blockDimZ, sharedMemBytes, hStream, kernelParams, extra) {
  Launch launch = make_launch(f, {gridDimX, gridDimY, gridDimZ}, {blockDimX, blockDimY, blockDimZ},
                              sharedMemBytes, kernelParams, extra);
  load_code_of(f);
  submit(*stream_for_work(hStream), std::move(launch));
}

SIM_STREAM_CALL(cuLaunchKernelEx, _ptsz, config, f, kernelParams, extra) {
  require(config);
  if (config->numAttrs) not_modelled("launch attributes");
  Launch launch = make_launch(f, {config->gridDimX, config->gridDimY, config->gridDimZ},
                              {config->blockDimX, config->blockDimY, config->blockDimZ},
                              config->sharedMemBytes, kernelParams, extra);
  load_code_of(f);
  submit(*stream_for_work(config->hStream), std::move(launch));
}

}  // namespace sim
