// Feeds the registries from the driver's calls. A free is noted on entry, because by its exit
// another thread may have the address.
#include "driver/call_params.h"
#include "driver/driver.h"
#include "intercept/array_size.h"
#include "intercept/hook.h"
#include "intercept/mapped_handles.h"
#include "observe/attribution/guarded.h"
#include "observe/attribution/host_registry.h"
#include "observe/attribution/observers.h"
#include "observe/attribution/out_of_memory.h"

namespace oversub::attribution {
namespace {

using Kind = Allocation::Kind;

struct Handles : EmptyAfterFork, MappedHandles {};

const void* as_pointer(CUdeviceptr address) { return reinterpret_cast<const void*>(address); }

Pool pool_of(const Origin& origin, Kind kind) {
  if (InCupyPool::active()) return Pool::kCupy;
  // Its blocks are reported only where the adapter runs, and not by its asynchronous backend.
  return origin.is_torch_allocator && has_python() && kind != Kind::kOrdered ? Pool::kTorch
                                                                             : Pool::kNone;
}

void allocated(const hook::ObservedCall& call, const CUdeviceptr* address, Bytes size, Kind kind) {
  if (call.result == CUDA_ERROR_OUT_OF_MEMORY) {
    if (kind != Kind::kManaged || call.is_drivers_result) explain_failure(call, size, Scarce::kGpu);
  }
  if (call.result != CUDA_SUCCESS || !address || *address == 0) return;
  forget_failure();
  CUdevice device = 0;
  driver().cuCtxGetDevice(&device);
  // A small stream-ordered allocation takes less time than unwinding the stack.
  const bool is_quick = kind == Kind::kOrdered && size < kMiB && !records_every_block();
  const Origin origin = is_quick ? Origin{kTheProgram, unknown_site(), false} : find_origin();
  add_allocation({*address, size, device, call.context, kind, pool_of(origin, kind), origin.library,
                  origin.site});
}

void created(const hook::ObservedCall& call, const cuMemCreate_params& params) {
  if (!params.prop) return;
  const CUmemLocation& place = params.prop->location;
  const bool on_host = place.type != CU_MEM_LOCATION_TYPE_DEVICE;
  if (call.result == CUDA_ERROR_OUT_OF_MEMORY) {
    explain_failure(call, params.size, on_host ? Scarce::kPinned : Scarce::kGpu);
  }
  if (call.result != CUDA_SUCCESS) return;
  const CUdeviceptr key = Guarded<Handles>()->create(*params.handle, params.size);
  const Origin origin = find_origin();
  if (on_host) return add_pinned(as_pointer(key), params.size, origin, nullptr);
  add_allocation({key, params.size, place.id, nullptr, Kind::kHandle,
                  pool_of(origin, Kind::kHandle), origin.library, origin.site});
}

// A key is in one of the two registries.
void remove_handles(const std::deque<CUdeviceptr>& keys) {
  for (const CUdeviceptr key : keys) remove_pinned(as_pointer(key)), remove_allocation(key);
}

void watch_handles() {
  const auto create = [](auto& call, auto& params) { created(call, params); };
  OVERSUB_OBSERVE(cuMemCreate, nullptr, create);

  const auto map = [](auto& call, auto& params) {
    if (call.result == CUDA_SUCCESS) Guarded<Handles>()->map(params.ptr, params.handle);
  };
  OVERSUB_OBSERVE(cuMemMap, nullptr, map);

  const auto release = [](auto&, auto& params) {
    const auto gone = Guarded<Handles>()->release(params.handle);
    remove_handles(gone);
  };
  OVERSUB_OBSERVE(cuMemRelease, release, nullptr);

  const auto unmap = [](auto&, auto& params) {
    const auto gone = Guarded<Handles>()->unmap(params.ptr, params.size);
    remove_handles(gone);
  };
  OVERSUB_OBSERVE(cuMemUnmap, unmap, nullptr);
}

void watch_device_memory() {
  const auto plain = [](auto& call, auto& p) { allocated(call, p.dptr, p.bytesize, Kind::kPlain); };
  OVERSUB_OBSERVE(cuMemAlloc_v2, nullptr, plain);

  const auto pitched = [](auto& call, auto& p) {
    const Bytes pitch = call.result == CUDA_SUCCESS ? *p.pPitch : p.WidthInBytes;
    allocated(call, p.dptr, pitch * p.Height, Kind::kPlain);
  };
  OVERSUB_OBSERVE(cuMemAllocPitch_v2, nullptr, pitched);

  const auto managed = [](auto& call, auto& p) {
    allocated(call, p.dptr, p.bytesize, Kind::kManaged);
  };
  OVERSUB_OBSERVE(cuMemAllocManaged, nullptr, managed);

  const auto ordered = [](auto& call, auto& p) {
    allocated(call, p.dptr, p.bytesize, Kind::kOrdered);
  };
  OVERSUB_OBSERVE_BOTH(cuMemAllocAsync, _ptsz, nullptr, ordered);
  OVERSUB_OBSERVE_BOTH(cuMemAllocFromPoolAsync, _ptsz, nullptr, ordered);

  const auto free = [](auto&, auto& params) { remove_allocation(params.dptr); };
  OVERSUB_OBSERVE(cuMemFree_v2, free, nullptr);
  OVERSUB_OBSERVE_BOTH(cuMemFreeAsync, _ptsz, free, nullptr);
}

void watch_arrays() {
  const auto create = [](auto& call, auto& p) {
    const auto* handle = reinterpret_cast<const CUdeviceptr*>(p.pHandle);
    allocated(call, handle, size_of_array(p), Kind::kHandle);
  };
  OVERSUB_OBSERVE(cuArrayCreate_v2, nullptr, create);
  OVERSUB_OBSERVE(cuArray3DCreate_v2, nullptr, create);
  OVERSUB_OBSERVE(cuMipmappedArrayCreate, nullptr, create);

  const auto plain = [](auto&, auto& p) {
    remove_allocation(reinterpret_cast<CUdeviceptr>(p.hArray));
  };
  const auto mipmapped = [](auto&, auto& p) {
    remove_allocation(reinterpret_cast<CUdeviceptr>(p.hMipmappedArray));
  };
  OVERSUB_OBSERVE(cuArrayDestroy, plain, nullptr);
  OVERSUB_OBSERVE(cuMipmappedArrayDestroy, mipmapped, nullptr);
}

void watch_pinned_memory() {
  const auto pinned = [](auto& call, auto& params) {
    if (call.result == CUDA_ERROR_OUT_OF_MEMORY) {
      explain_failure(call, params.bytesize, Scarce::kPinned);
    }
    if (call.result != CUDA_SUCCESS || params.bytesize == 0) return;
    add_pinned(*params.pp, params.bytesize, find_origin(), call.context);
  };
  OVERSUB_OBSERVE(cuMemHostAlloc, nullptr, pinned);
  OVERSUB_OBSERVE(cuMemAllocHost_v2, nullptr, pinned);

  // Memory that is pinned in place is a host array already.
  const auto registered = [](auto& call, auto& params) {
    if (call.result != CUDA_ERROR_OUT_OF_MEMORY) return;
    explain_failure(call, params.bytesize, Scarce::kPinned);
  };
  OVERSUB_OBSERVE(cuMemHostRegister_v2, nullptr, registered);

  const auto free = [](auto&, auto& params) { remove_pinned(params.p); };
  OVERSUB_OBSERVE(cuMemFreeHost, free, nullptr);
}

}  // namespace

void watch_allocations() {
  watch_device_memory();
  watch_handles();
  watch_arrays();
  watch_pinned_memory();
}

}  // namespace oversub::attribution
