#include "gpu/managed/calls.h"

#include <dlfcn.h>

namespace oversub::managed {
namespace {

// The forms that take a location came with CUDA 12.2, and CUDA 13's headers have no others.
using PrefetchByOrdinal = CUresult(CUdeviceptr, std::size_t, CUdevice, CUstream);
using AdviseByOrdinal = CUresult(CUdeviceptr, std::size_t, CUmem_advise, CUdevice);
constexpr int kFirstWithLocations = 12020;

// Null if the driver lacks it.
template <class Function>
Function* entry(const char* symbol) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return library ? reinterpret_cast<Function*>(dlsym(library, symbol)) : nullptr;
}

bool takes_locations() { return driver().version >= kFirstWithLocations; }

CUmemLocation location_of(CUdevice place) {
  if (place == kHost) return {CU_MEM_LOCATION_TYPE_HOST, 0};
  return {CU_MEM_LOCATION_TYPE_DEVICE, place};
}

template <class Function, class... Args>
CUresult call(Function* function, Args... args) {
  return function ? function(args...) : CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace

CUresult allocate(CUdeviceptr* address, Bytes size) {
  static const auto function = entry<decltype(cuMemAllocManaged)>("cuMemAllocManaged");
  return call(function, address, size, CU_MEM_ATTACH_GLOBAL);
}

bool prefetch(Extent range, CUdevice to, CUstream stream) {
  static const auto by_location = entry<decltype(cuMemPrefetchAsync_v2)>("cuMemPrefetchAsync_v2");
  static const auto by_ordinal = entry<PrefetchByOrdinal>("cuMemPrefetchAsync");
  const CUresult status =
      takes_locations() ? call(by_location, range.address, range.size, location_of(to), 0U, stream)
                        : call(by_ordinal, range.address, range.size, to, stream);
  return status == CUDA_SUCCESS;
}

void advise(Extent range, CUmem_advise advice, CUdevice about) {
  static const auto by_location = entry<decltype(cuMemAdvise_v2)>("cuMemAdvise_v2");
  static const auto by_ordinal = entry<AdviseByOrdinal>("cuMemAdvise");
  takes_locations() ? call(by_location, range.address, range.size, advice, location_of(about))
                    : call(by_ordinal, range.address, range.size, advice, about);
}

void wait_in_stream(CUstream stream, CUevent event) {
  static const auto function = entry<decltype(cuStreamWaitEvent)>("cuStreamWaitEvent");
  call(function, stream, event, 0U);
}

}  // namespace oversub::managed
