// The twin of the product's kernel in native/gpu/pager/digest_kernel.h.
#include "gpu/pager/digest_kernel.h"
#include "kernels/words.h"

namespace sim {

SIM_KERNEL(oversub_digest) {
  using namespace oversub::digest_kernel;
  constexpr uint64_t kPrime = ~uint64_t{0} - 58;
  const auto data = launch.argument<CUdeviceptr>(0);
  const auto steps = launch.argument<uint32_t>(1);
  std::vector<uint64_t> keys(2 * kThreads + 8 * steps);
  memory.read(launch.argument<CUdeviceptr>(2), keys.data(), keys.size() * 8);

  std::vector<__uint128_t> totals(2 * kBlocks * kThreads);
  std::vector<uint32_t> words(kBytesPerStep / 4);
  for (uint32_t step = 0; step < steps; ++step) {
    memory.read(data + uint64_t{step} * kBytesPerStep, words.data(), kBytesPerStep);
    const uint64_t* key = &keys[2 * kThreads + 8 * step];
    for (size_t index = 0; index < words.size(); ++index) {
      totals[index / 4 * 2] += __uint128_t{key[index % 4 * 2]} * words[index];
      totals[index / 4 * 2 + 1] += __uint128_t{key[index % 4 * 2 + 1]} * words[index];
    }
  }

  std::vector<uint32_t> sums(kBlocks * kSumsPerBlock);
  for (size_t index = 0; index < totals.size(); ++index) {
    const uint64_t value = totals[index] % kPrime * keys[index % (2 * kThreads)] % kPrime;
    uint32_t* limbs = &sums[index / (2 * kThreads) * kSumsPerBlock + index % 2 * 4];
    for (int limb = 0; limb < 4; ++limb) limbs[limb] += value >> 16 * limb & 0xffff;
  }
  memory.write(launch.argument<CUdeviceptr>(3), sums.data(), sums.size() * 4);
}

}  // namespace sim
