// Device, stream-ordered and pinned allocations.
#include "api/call.h"
#include "model/capture.h"

namespace sim {
namespace {

CUdeviceptr allocate_now(Mapping::Kind kind, size_t size) {
  refuse_if_unsafe();
  require(size > 0);
  return address_space().allocate(kind, current_context(), size);
}

void* allocate_pinned(size_t size) {
  return size ? reinterpret_cast<void*>(allocate_now(Mapping::Kind::kPinned, size)) : nullptr;
}

MappingPtr claim_for_free(CUdeviceptr address, bool pinned) {
  MappingPtr mapping = address_space().find(address);
  require(mapping && mapping->base == address && !mapping->free_is_queued);
  require(mapping->kind != Mapping::Kind::kVmm && mapping->physical->on_host() == pinned);
  mapping->free_is_queued = true;
  return mapping;
}

void free_now(CUdeviceptr address, bool pinned) {
  if (!address) return;
  refuse_if_unsafe();
  MappingPtr mapping = claim_for_free(address, pinned);
  // Freeing stream-ordered memory this way is documented not to wait.
  if (mapping->kind != Mapping::Kind::kStreamOrdered) drain(*mapping->owner);
  address_space().remove(mapping);
  require_healthy(*mapping->owner);
}

std::shared_ptr<Stream> stream_for_memory(CUstream handle) {
  auto stream = stream_for_work(handle);
  if (stream->capture) not_modelled("memory nodes in graphs");
  return stream;
}

CUdeviceptr allocate_in_stream(size_t size, CUstream stream) {
  if (!size) return 0;
  return address_space().allocate(Mapping::Kind::kStreamOrdered, *stream_for_memory(stream)->owner,
                                  size);
}

// A pool keeps nothing, so all that it has is its device.
struct Pool : Object {
  CUdevice device;
};

CUmemoryPool make_pool(CUdevice device) {
  require_device(device);
  auto pool = std::make_shared<Pool>();
  pool->device = device;
  return publish<CUmemoryPool>(pool);
}

}  // namespace

SIM_CALL(cuMemGetInfo_v2, kContext, free, total) {
  if (free) *free = free_bytes(current_context().device);
  if (total) *total = options().device_memory;
}

SIM_CALL(cuMemAlloc_v2, kContext, dptr, bytesize) {
  require(dptr);
  *dptr = allocate_now(Mapping::Kind::kDevice, bytesize);
}

SIM_CALL(cuMemAllocPitch_v2, kContext, dptr, pPitch, WidthInBytes, Height, ElementSizeBytes) {
  require(dptr && (ElementSizeBytes == 4 || ElementSizeBytes == 8 || ElementSizeBytes == 16));
  out(pPitch) = round_up(WidthInBytes, 512);
  *dptr = allocate_now(Mapping::Kind::kDevice, *pPitch * Height);
}

SIM_CALL(cuMemFree_v2, kContext, dptr) { free_now(dptr, false); }

SIM_STREAM_CALL(cuMemAllocAsync, _ptsz, dptr, bytesize, hStream) {
  out(dptr) = allocate_in_stream(bytesize, hStream);
}

SIM_CALL(cuDeviceGetDefaultMemPool, kInit, pool_out, dev) {
  CUmemoryPool& pool = immortal<std::map<CUdevice, CUmemoryPool>>()[dev];
  out(pool_out) = pool ? pool : pool = make_pool(dev);
}

SIM_CALL(cuMemPoolCreate, kInit, pool, poolProps) {
  require(poolProps && poolProps->allocType == CU_MEM_ALLOCATION_TYPE_PINNED);
  if (poolProps->location.type != CU_MEM_LOCATION_TYPE_DEVICE) not_modelled("pools on the host");
  out(pool) = make_pool(poolProps->location.id);
}

SIM_CALL(cuMemPoolDestroy, kInit, pool) { withdraw(*object<Pool>(pool)); }

SIM_CALL(cuMemPoolTrimTo, kInit, pool, minBytesToKeep) { object<Pool>(pool); }

SIM_CALL(cuMemPoolSetAttribute, kInit, pool, attr, value) { object<Pool>(pool); }

// Stream-ordered memory is open to every device here, so this only has to be seen.
SIM_CALL(cuMemPoolSetAccess, kInit, pool, map, count) {
  require(pool && map && count);
  require(options().peer_access, CUDA_ERROR_INVALID_DEVICE);
}

SIM_STREAM_CALL(cuMemAllocFromPoolAsync, _ptsz, dptr, bytesize, pool, hStream) {
  if (object<Pool>(pool)->device != stream_of(hStream)->owner->device)
    not_modelled("another device's pool");
  out(dptr) = allocate_in_stream(bytesize, hStream);
}

SIM_STREAM_CALL(cuMemFreeAsync, _ptsz, dptr, hStream) {
  if (!dptr) return;
  auto stream = stream_for_memory(hStream);
  MappingPtr found = address_space().find(dptr);
  require(!found || !found->managed, CUDA_ERROR_NOT_SUPPORTED);
  stream->enqueue("a free", [mapping = claim_for_free(dptr, false)](Access&) {
    Locked locked;
    address_space().remove(mapping);
  });
}

SIM_CALL(cuMemHostAlloc, kContext, pp, bytesize, Flags) {
  require(pp);
  *pp = allocate_pinned(bytesize);
}

SIM_CALL(cuMemAllocHost_v2, kContext, pp, bytesize) {
  require(pp);
  *pp = allocate_pinned(bytesize);
}

SIM_CALL(cuMemFreeHost, kContext, p) { free_now(reinterpret_cast<CUdeviceptr>(p), true); }

SIM_CALL(cuMemHostRegister_v2, kContext, p, bytesize, Flags) {
  refuse_if_unsafe();
  address_space().register_pages(current_context(), {reinterpret_cast<CUdeviceptr>(p), bytesize});
}

SIM_CALL(cuMemHostUnregister, kContext, p) {
  MappingPtr mapping = address_space().find(reinterpret_cast<CUdeviceptr>(p));
  require(mapping && mapping->is_registered, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  address_space().remove(mapping);
}

SIM_CALL(cuMemHostGetDevicePointer_v2, kContext, pdptr, p, Flags) {
  MappingPtr mapping = address_space().find(reinterpret_cast<CUdeviceptr>(p));
  require(Flags == 0 && mapping && mapping->kind == Mapping::Kind::kPinned);
  out(pdptr) = reinterpret_cast<CUdeviceptr>(p);
}

}  // namespace sim
