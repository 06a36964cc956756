#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "driver/handles.h"
#include "gpu/pager/digest.h"

namespace oversub {

// Takes digests on the GPU, of 128 bits for each part.
//
// Each half is the sum over the part's 32-bit words of word * a[block] * b[thread] * c[step],
// modulo the prime p = 2^64 - 59, where (block, thread, step) is the word's position and the keys
// are uniformly random. For two different parts the difference is a non-zero polynomial of degree 3
// in the keys, so by the Schwartz-Zippel lemma both halves agree with probability at most (3/p)^2 <
// 2^-124.
class Digester {
 public:
  static constexpr Bytes kMaxSize = 256 * kMiB;

  // `slots` digests can be under way at once, each from one thread.
  explicit Digester(int slots);
  ~Digester();

  // `size` is a multiple of 2 MiB. Waits on `done`, an event of the caller's.
  Digest digest(int slot, CUdeviceptr data, Bytes size, CUevent done);

 private:
  Digest combine_blocks(int slot, Bytes size) const;

  Stream stream_ = make_stream();
  Module module_;
  CUfunction kernel_ = nullptr;
  std::vector<std::uint64_t> block_keys_;
  PinnedBuffer sums_;
  CUdeviceptr sums_on_device_ = 0;
  CUdeviceptr device_keys_ = 0;
};

}  // namespace oversub
