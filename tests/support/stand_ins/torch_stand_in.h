#pragma once

#include <cstddef>
#include <cstdint>

extern "C" int cudaMalloc(void** output, std::size_t size);
extern "C" int cudaFree(void* address);

namespace c10 {

struct Device {
  std::int8_t type, index;
};

void reportMemoryUsageToProfiler(void* block, std::int64_t change, std::size_t used,
                                 std::size_t reserved, Device device);

}  // namespace c10
