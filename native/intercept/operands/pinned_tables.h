#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "gpu/pager/address_space.h"

namespace oversub {

// Pointer tables that the CPU writes into pinned memory, where kernels read them with no copy for
// the hook to see. MAGMA does so. Thread-safe, and never destroyed.
class PinnedTables {
 public:
  static PinnedTables& instance();

  // `device` is the GPU that was current when it was allocated.
  void add(Extent pinned, CUdevice device);
  // Must come before the memory is freed.
  void remove(CUdeviceptr address);
  void remove_all_of(CUdevice device);

  // Where one of `words` points into pinned memory, appends the run of our addresses that is there.
  void follow(std::vector<std::uint64_t>& words);

 private:
  struct Block {
    CUdeviceptr end;
    CUdevice device;
  };

  void update_bounds();

  std::mutex mutex_;
  std::map<CUdeviceptr, Block> pinned_;
  std::atomic<std::uint64_t> low_{0};
  std::atomic<std::uint64_t> high_{0};
};

}  // namespace oversub
