// The twin of the product's kernel in native/gpu/pager/memset_kernel.cpp.
#include "kernels/words.h"

namespace sim {

SIM_KERNEL(oversub_memset) {
  const auto address = launch.argument<CUdeviceptr>(0);
  const auto pattern = launch.argument<uint32_t>(2);
  std::vector<uint8_t> bytes(launch.argument<uint64_t>(1));
  for (size_t index = 0; index < bytes.size(); ++index) {
    bytes[index] = pattern >> 8 * ((address + index) % 4);
  }
  memory.write(address, bytes.data(), bytes.size());
}

}  // namespace sim
