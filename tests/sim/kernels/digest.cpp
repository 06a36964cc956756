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

  // A few steps at a time, since our buffers count against the host budget of the test.
  constexpr size_t kGroup = 4, kStepBytes = kBytesPerStep / kBlocks;
  std::vector<uint32_t> sums(kBlocks * kSumsPerBlock), words(kGroup * kStepBytes / 4);
  for (size_t block = 0; block < kBlocks; ++block) {
    std::vector<__uint128_t> totals(2 * kThreads);
    for (uint64_t step = 0; step < steps; ++step) {
      if (step % kGroup == 0)
        memory.read(data + (block * steps + step) * kStepBytes, words.data(), kGroup * kStepBytes);
      const uint64_t* key = &keys[2 * kThreads + 8 * step];
      for (size_t index = 0; index < totals.size(); ++index) {
        const uint32_t* word = &words[step % kGroup * kStepBytes / 4 + index / 2 * 4];
        const uint64_t* half = key + index % 2;
        totals[index] += __uint128_t{half[0]} * word[0] + __uint128_t{half[2]} * word[1] +
                         __uint128_t{half[4]} * word[2] + __uint128_t{half[6]} * word[3];
      }
    }
    for (size_t index = 0; index < totals.size(); ++index) {
      const uint64_t value = totals[index] % kPrime * keys[index] % kPrime;
      uint32_t* limbs = &sums[block * kSumsPerBlock + index % 2 * 4];
      for (int limb = 0; limb < 4; ++limb) limbs[limb] += value >> 16 * limb & 0xffff;
    }
  }
  memory.write(launch.argument<CUdeviceptr>(3), sums.data(), sums.size() * 4);
}

}  // namespace sim
