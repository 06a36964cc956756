#include "intercept/operands/signature.h"

#include "driver/capabilities.h"
#include "gpu/failure.h"
#include "intercept/operands/loaded_code.h"

namespace oversub {
namespace {

// The driver gives these errors past the last parameter, and for the other kind of handle. After
// any other, the list would be cut short and operands missed.
template <class Query, class Handle>
ParameterSizes parameter_sizes(Query query, Handle handle) {
  ParameterSizes sizes;
  for (int failures = 0; failures < 3;) {
    std::size_t offset, size;
    const CUresult status = query(handle, sizes.size(), &offset, &size);
    if (status == CUDA_ERROR_INVALID_VALUE || status == CUDA_ERROR_INVALID_HANDLE) break;
    failures = status == CUDA_SUCCESS ? 0 : failures + 1;
    if (status == CUDA_SUCCESS) sizes.push_back(size);
  }
  return sizes;
}

Signature ask_driver(CUfunction function) {
  const Driver& cu = driver();
  const auto as_kernel = reinterpret_cast<CUkernel>(function);
  Signature signature{.sizes = parameter_sizes(cu.cuFuncGetParamInfo, function)};
  CUmodule module = nullptr;
  CUlibrary library = nullptr;
  const char* name = nullptr;
  if (signature.sizes->empty())
    signature.sizes = parameter_sizes(cu.cuKernelGetParamInfo, as_kernel);
  signature.is_function = cu.cuFuncGetModule(&module, function) == CUDA_SUCCESS;
  if (signature.is_function) {
    cu.cuFuncGetName(&name, function);
    signature.module = module;
  } else {
    cu.cuKernelGetName(&name, as_kernel);
    if (cu.cuKernelGetLibrary(&library, as_kernel) == CUDA_SUCCESS) signature.module = library;
  }
  signature.name = name ? name : "";
  return signature;
}

// Where the capability is only hidden, the driver can check what was read.
void compare_with_driver(CUfunction function, const Signature& read) {
  const Signature told = ask_driver(function);
  const bool is_excused = !read.sizes && !LoadedCode::instance().has_seen_all();
  if (is_excused || told.name.empty() || (told.sizes == read.sizes && told.name == read.name))
    return;
  failure::poison("the cubin and the driver disagree on the kernel " + told.name +
                      (read.sizes ? "." : ", which no cubin describes."),
                  CUDA_ERROR_UNKNOWN);
}

}  // namespace

Signature signature_of(CUfunction handle, const char* launched_as) {
  if (uses_parameter_info()) return ask_driver(handle);
  Signature signature = LoadedCode::instance().signature_of(handle, launched_as);
  if (driver_has_parameter_info()) compare_with_driver(handle, signature);
  return signature;
}

}  // namespace oversub
