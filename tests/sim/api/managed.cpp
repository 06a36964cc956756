// Managed memory, with the forms of prefetch and advise that CUDA 12 and 13 have.
#include "model/managed.h"

#include "api/call.h"
#include "model/capture.h"
#include "model/counters.h"

// cuda.h turns these names into those of the newer forms.
#undef cuMemAdvise
#undef cuMemPrefetchAsync

namespace sim {
namespace {

MappingPtr managed_range(CUdeviceptr address, size_t size) {
  MappingPtr mapping = address_space().find(address);
  require(mapping && mapping->managed && size > 0 && size <= mapping->end() - address);
  return mapping;
}

int place_of(CUmemLocation location) {
  require(options().driver_version >= 12020, CUDA_ERROR_NOT_SUPPORTED);
  if (location.type == CU_MEM_LOCATION_TYPE_HOST) return kHost;
  if (location.type != CU_MEM_LOCATION_TYPE_DEVICE) not_modelled("NUMA nodes for managed memory");
  require_device(location.id);
  return location.id;
}

void require_reachable(const Managed& managed, int place) {
  if (place == kHost) return;
  require_device(place);
  require(options().concurrent_managed, CUDA_ERROR_INVALID_DEVICE);
  if (place != managed.device) not_modelled("managed memory on a second GPU");
}

void prefetch_managed(CUdeviceptr address, size_t size, int place, CUstream handle) {
  MappingPtr mapping = managed_range(address, size);
  require(options().concurrent_managed, CUDA_ERROR_INVALID_DEVICE);
  require_reachable(*mapping->managed, place);
  uncaptured_stream(handle)->enqueue("a prefetch", [=](Access&) {
    Locked locked;
    mapping->managed->prefetch(address - mapping->base, size, place);
  });
}

void advise_managed(CUdeviceptr address, size_t size, CUmem_advise advice, int place) {
  MappingPtr mapping = managed_range(address, size);
  require_reachable(*mapping->managed, place);
  mapping->managed->advise(address - mapping->base, size, advice, place);
}

}  // namespace

SIM_CALL(cuMemAllocManaged, kContext, dptr, bytesize, flags) {
  require(options().managed, CUDA_ERROR_NOT_SUPPORTED);
  require(dptr && bytesize && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST));
  refuse_if_unsafe();
  require(options().concurrent_managed ||
              counters().managed_bytes + bytesize <= options().device_memory,
          CUDA_ERROR_OUT_OF_MEMORY);
  *dptr = address_space().allocate(Mapping::Kind::kManaged, current_context(), bytesize);
}

SIM_STREAM_CALL(cuMemPrefetchAsync, _ptsz, devPtr, count, dstDevice, hStream) {
  prefetch_managed(devPtr, count, dstDevice, hStream);
}

SIM_STREAM_CALL(cuMemPrefetchAsync_v2, _ptsz, devPtr, count, location, flags, hStream) {
  require(flags == 0);
  prefetch_managed(devPtr, count, place_of(location), hStream);
}

SIM_CALL(cuMemAdvise, kContext, devPtr, count, advice, device) {
  advise_managed(devPtr, count, advice, device);
}

SIM_CALL(cuMemAdvise_v2, kContext, devPtr, count, advice, location) {
  advise_managed(devPtr, count, advice, place_of(location));
}

// How many bytes of a managed range are on the GPU, which no real call tells.
SIM_EXPORT int64_t simManagedOnDevice(CUdeviceptr address, size_t size) {
  Locked locked;
  MappingPtr mapping = address_space().find(address);
  if (!mapping || !mapping->managed) return -1;
  int64_t bytes = 0;
  for (ManagedPage& page : mapping->managed->pages(address - mapping->base, size)) {
    bytes += page.on_device ? page.size : 0;
  }
  return bytes;
}

}  // namespace sim
