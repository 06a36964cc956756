// Stands in for libc10_cuda.so. Its imports are in the pager's tests.
#include "../../support/stand_ins/torch_stand_in.h"

#include <thread>

extern "C" {

int new_segment(void** output, std::size_t size) { return cudaMalloc(output, size); }
int free_segment(void* address) { return cudaFree(address); }

int report(void* block, std::int64_t change) {
  static std::size_t used = 0;
  c10::reportMemoryUsageToProfiler(block, change, used += change, 0, {1, 0});
  return 0;
}

// As autograd does, on a thread that Python does not know.
int report_from_a_thread(void* block, std::int64_t change) {
  std::thread(report, block, change).join();
  return 0;
}
}
