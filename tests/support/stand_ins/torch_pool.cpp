// Stands in for libc10_cuda.so, whose calls through its jump slots oversub redirects.
#include "torch_stand_in.h"

extern "C" {

int new_segment(void** output, std::size_t size) { return cudaMalloc(output, size); }
int free_segment(void* address) { return cudaFree(address); }
int report(void* block, std::int64_t change) {
  c10::reportMemoryUsageToProfiler(block, change, 0, 0, {1, 3});
  return 0;
}
}
