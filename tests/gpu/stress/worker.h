#pragma once

#include <array>
#include <random>
#include <string>
#include <vector>

#include "gpu/registry.h"

namespace stress {

using oversub::Bytes;
using oversub::kMiB;

// Ends the process, since other threads may be waiting for the one that failed.
[[noreturn]] void fail(const std::string& problem);
#define CU(call)                                            \
  if (const CUresult status = call; status != CUDA_SUCCESS) \
  ::stress::fail(oversub::DriverError(#call, status).what())

// Holds the pattern of `seed` once the work on `stream` is done.
struct Array {
  CUdeviceptr address = 0;
  Bytes size = 0;
  std::uint32_t seed = 0;
  int stream = 0;
  bool kept = false;

  oversub::Extent extent() const { return {address, size}; }
  std::uint64_t words() const { return size / 4; }
};

// One thread of a program: it does random things to arrays of its own, and reads shared ones.
class Worker {
 public:
  static constexpr Bytes kLargestArray = 8 * kMiB;

  Worker(std::uint64_t seed, CUmodule kernels, std::vector<Array> shared);

  void step();
  // Checks every array, and hands them over.
  std::vector<Array> finish();
  void allocate();

 private:
  static constexpr int kOwnStreams = 2;

  std::uint64_t below(std::uint64_t bound) { return random_() % bound; }
  Array& any() { return arrays_[below(arrays_.size())]; }
  // Makes the current stream wait for the array's last one.
  void take(Array& array);
  CUstream stream() const { return streams_[current_]; }
  template <class... Arguments>
  void launch(const char* kernel, Arguments... arguments);
  void fill(Array& array);
  void check(const Array& array);
  void require_no_mismatch();

  void free();
  void update();
  void verify();
  void read_shared();
  void copy();
  void upload();
  void download();
  void update_through_table();
  void update_through_graph();
  void keep();
  void prefetch();
  void evict();
  void pass_through_pool();
  void replace_stream();

  std::mt19937_64 random_;
  CUmodule kernels_;
  std::vector<Array> shared_;
  std::vector<Array> arrays_;
  std::array<CUstream, kOwnStreams + 2> streams_{nullptr, nullptr, CU_STREAM_PER_THREAD,
                                                 CU_STREAM_LEGACY};
  int current_ = 0;
  CUevent event_;
  CUdeviceptr mismatches_;
  CUdeviceptr table_;
  std::vector<std::uint32_t> buffer_;
};

}  // namespace stress
