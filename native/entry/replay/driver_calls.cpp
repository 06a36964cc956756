// The driver's functions that the pager calls, on the model of a machine.
#include "entry/replay/driver_calls.h"

#include <cstdlib>
#include <cstring>
#include <utility>

#include "gpu/pager/digest_kernel.h"
#include "gpu/tiers/gpu.h"

namespace oversub::replay {

WorkQueue& queue_of(CUstream stream) {
  static WorkQueue& default_queue = *new WorkQueue;
  const bool is_default = !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  return is_default ? default_queue : *reinterpret_cast<WorkQueue*>(stream);
}

}  // namespace oversub::replay

namespace {

using namespace oversub;
using namespace oversub::replay;

// Larger than any budget, so that the budget is the limit.
constexpr Bytes kGpuSize = Bytes{1} << 42;
constexpr Duration kKernelStart = 5us;
const auto kScanKernel = reinterpret_cast<CUfunction>(1);

struct Point {
  WorkQueue* queue = nullptr;
  std::uint64_t count = 0;
  bool sleeps = false;  // Otherwise a wait for it spins.
  Instant recorded{};

  Instant passed() const { return std::max(recorded, queue->done_at(count)); }
};

Point& point_of(CUevent event) { return *reinterpret_cast<Point*>(event); }

std::shared_ptr<Memory>* memory_of(CUmemGenericAllocationHandle handle) {
  return reinterpret_cast<std::shared_ptr<Memory>*>(handle);
}

template <class Output, class Value>
CUresult give(Output* output, Value value) {
  *output = (Output)value;
  return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  queue_of(stream).add(std::move(work));
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, kContext); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, 0); }
CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return give(value, 1); }
CUresult cuCtxGetStreamPriorityRange(int* least, int* most) { return give(least, *most = 0); }
CUresult cuMemGetInfo(size_t* unused, size_t* total) { return give(unused, *total = kGpuSize); }

CUresult cuMemGetAllocationGranularity(size_t* unit, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return give(unit, kGranule);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  static CUdeviceptr next = Bytes{1} << 48;
  return give(address, std::exchange(next, next + round_up(size, kGranule)));
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return cuMemAddressReserve(address, size, 0, 0, 0);
}

CUresult cuMemHostAlloc(void** data, size_t size, unsigned) { return give(data, calloc(size, 1)); }

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned) {
  return give(address, data);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* wanted, unsigned long long) {
  const bool on_host = wanted->location.type != CU_MEM_LOCATION_TYPE_DEVICE;
  return give(handle, new std::shared_ptr(machine().create(on_host, size)));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete memory_of(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  machine().map(address, size, *memory_of(handle));
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t, const CUmemAccessDesc* access, size_t) {
  machine().grant_access(address, access->location.type != CU_MEM_LOCATION_TYPE_DEVICE);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t) {
  machine().unmap(address);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
  return give(stream, new WorkQueue);
}

CUresult cuStreamSynchronize(CUstream stream) {
  queue_of(stream).await(queue_of(stream).added());
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return give(event, new Point{.sleeps = (flags & CU_EVENT_BLOCKING_SYNC) != 0});
}

CUresult cuEventDestroy(CUevent event) {
  delete &point_of(event);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  point_of(event).queue = &queue_of(stream);
  point_of(event).recorded = fibers::now();
  return give(&point_of(event).count, queue_of(stream).added());
}

CUresult cuEventQuery(CUevent event) {
  const Point& point = point_of(event);
  return !point.queue || point.queue->has_done(point.count) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  if (cuEventQuery(stop) != CUDA_SUCCESS) return CUDA_ERROR_NOT_READY;
  return give(milliseconds, 1e3 * seconds(point_of(stop).passed() - point_of(start).passed()));
}

CUresult cuEventSynchronize(CUevent event) {
  if (cuEventQuery(event) == CUDA_SUCCESS) return CUDA_SUCCESS;
  point_of(event).queue->await(point_of(event).count);
  if (point_of(event).sleeps) fibers::sleep_for(machine().costs.wake_up);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
  return enqueue(stream, [=] { machine().copy(target, source, size); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
  return cuMemcpyAsync(target, source, size, stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void*, size_t size, CUstream stream) {
  return cuMemcpyAsync(target, 0, size, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char, size_t size, CUstream stream) {
  return enqueue(stream, [=] {
    machine().compute(time_for(size, machine().costs.gpu_memory), {{target, size, 0, size}});
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void*) { return give(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return give(function, std::strcmp(name, "oversub_scan") == 0 ? kScanKernel : nullptr);
}

// The pager's kernels: oversub_scan, which finds nothing, and oversub_digest(data, steps, keys,
// sums).
CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void** arguments, void**) {
  if (kernel == kScanKernel) return enqueue(stream, [] { fibers::sleep_for(kKernelStart); });
  const CUdeviceptr data = *static_cast<CUdeviceptr*>(arguments[0]);
  const Bytes size =
      *static_cast<std::uint32_t*>(arguments[1]) * Bytes{digest_kernel::kBytesPerStep};
  auto* sums = *static_cast<std::uint32_t**>(arguments[3]);
  return enqueue(stream, [=] {
    machine().compute(kKernelStart + time_for(size, machine().costs.gpu_memory),
                      {{data, size, size, 0}});
    const auto contents = static_cast<std::uint32_t>(machine().memory_at(data)->contents);
    // A trace does not say which parts a kernel wrote, so all of them change.
    for (unsigned block = 0; block < digest_kernel::kBlocks; ++block)
      sums[block * digest_kernel::kSumsPerBlock] = contents;
  });
}

}  // extern "C"
