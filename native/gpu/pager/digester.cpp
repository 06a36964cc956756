#include "gpu/pager/digester.h"

#include <sys/random.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <system_error>

#include "gpu/pager/digest_kernel.h"

namespace oversub {
namespace {

using namespace digest_kernel;

constexpr std::uint64_t kPrime = ~std::uint64_t{0} - 58;
constexpr Bytes kSlotBytes = kBlocks * kSumsPerBlock * sizeof(std::uint32_t);
// A disk would take about as long to write less.
constexpr Bytes kLeastPart = 128 * kKiB;

std::vector<std::uint64_t> random_keys(std::size_t count) {
  std::vector<std::uint64_t> keys;
  while (keys.size() < count) {
    std::uint64_t batch[32];  // The most that getrandom promises to fill in one call.
    if (getrandom(batch, sizeof batch, 0) != sizeof batch) {
      if (errno == EINTR) continue;
      throw std::system_error(errno, std::generic_category(), "getrandom");
    }
    for (const std::uint64_t key : batch) {
      if (key < kPrime && keys.size() < count) keys.push_back(key);
    }
  }
  return keys;
}

}  // namespace

Digester::Digester(int slots) : block_keys_(random_keys(2 * kBlocks)) {
  CUmodule module;
  OVERSUB_CU(cuModuleLoadData, &module, kPtx);
  module_.reset(module);
  OVERSUB_CU(cuModuleGetFunction, &kernel_, module, "oversub_digest");

  void* sums;
  OVERSUB_CU(cuMemHostAlloc, &sums, slots * kSlotBytes, CU_MEMHOSTALLOC_DEVICEMAP);
  sums_.reset(sums);
  OVERSUB_CU(cuMemHostGetDevicePointer, &sums_on_device_, sums, 0);

  const auto keys = random_keys(2 * kThreads + 8 * (kMaxSize / kBytesPerStep));
  const Bytes key_bytes = keys.size() * sizeof keys[0];
  OVERSUB_CU(cuMemAlloc, &device_keys_, key_bytes);
  OVERSUB_CU(cuMemcpyHtoDAsync, device_keys_, keys.data(), key_bytes, stream_.get());
  OVERSUB_CU(cuStreamSynchronize, stream_.get());
}

Digester::~Digester() { driver().cuMemFree(device_keys_); }

Digest Digester::digest(int slot, CUdeviceptr data, Bytes size, CUevent done) {
  auto steps = static_cast<std::uint32_t>(size / kBytesPerStep);
  CUdeviceptr sums = sums_on_device_ + slot * kSlotBytes;
  void* arguments[] = {&data, &steps, &device_keys_, &sums};
  OVERSUB_CU(cuLaunchKernel, kernel_, kBlocks, 1, 1, kThreads, 1, 1, 0, stream_.get(), arguments,
             nullptr);
  try {
    OVERSUB_CU(cuEventRecord, done, stream_.get());
    OVERSUB_CU(cuEventSynchronize, done);
  } catch (const DriverError&) {
    driver().cuStreamSynchronize(stream_.get());  // The caller may free `data` once we throw.
    throw;
  }
  return combine_blocks(slot, size);
}

Digest Digester::combine_blocks(int slot, Bytes size) const {
  const auto* limbs = static_cast<const std::uint32_t*>(sums_.get()) + slot * kSlotBytes / 4;
  std::vector<Digest::Part> parts(std::min<Bytes>(std::bit_floor(size / kLeastPart), kBlocks));
  for (unsigned index = 0; index < 2 * kBlocks; ++index, limbs += 4) {
    __uint128_t sum = 0;
    for (int limb = 0; limb < 4; ++limb) sum += __uint128_t{limbs[limb]} << (16 * limb);
    std::uint64_t& half = parts[index / 2 * parts.size() / kBlocks][index % 2];
    half = static_cast<std::uint64_t>((sum % kPrime * block_keys_[index] + half) % kPrime);
  }
  return Digest(std::move(parts));
}

}  // namespace oversub
