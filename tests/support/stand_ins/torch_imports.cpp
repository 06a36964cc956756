// What the stand-in for libc10_cuda.so imports: the CUDA runtime's allocator, and c10's report.
#include "torch_stand_in.h"

extern "C" {

int reports_received = 0;

int cuMemAlloc_v2(void** output, std::size_t size);
int cuMemFree_v2(void* address);

int cudaMalloc(void** output, std::size_t size) { return cuMemAlloc_v2(output, size); }
int cudaFree(void* address) { return cuMemFree_v2(address); }
}

void c10::reportMemoryUsageToProfiler(void*, std::int64_t, std::size_t, std::size_t,
                                      Device device) {
  reports_received += device.type == 1 && device.index == 3;
}
