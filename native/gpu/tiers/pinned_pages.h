#pragma once

#include <cuda.h>

#include <cstddef>

#include "base/bytes.h"

namespace oversub {

// Ordinary pinned memory, for a driver that cannot map host memory at a chunk's address. The pages
// are ours and not cuMemHostAlloc's, since drivers differ in which part of RSS those show in.
class PinnedPages {
 public:
  // For the current context. Throws DriverError.
  explicit PinnedPages(Bytes size);
  ~PinnedPages() { release(); }
  PinnedPages(const PinnedPages&) = delete;

  std::byte* data() const { return data_; }
  CUdeviceptr on_gpu() const { return on_gpu_; }

 private:
  void populate();
  void release();

  const Bytes size_;
  std::byte* data_ = nullptr;
  Bytes populated_ = 0;
  bool is_registered_ = false;
  CUdeviceptr on_gpu_ = 0;
};

}  // namespace oversub
