#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "gpu/pager/address_space.h"

namespace oversub {

// Remembers the pointers that the program has copied into GPU memory, so that a kernel which is
// given only the table still names what it points to. Thread-safe, and never destroyed.
class PointerTables {
 public:
  // Larger uploads are data, and scanning them would cost more than copying them.
  static constexpr Bytes kLargestScanned = 256 * kKiB;

  static PointerTables& instance();

  // `source` is on the host, or on a GPU, where it may be a table itself. A source that the call
  // says is `on_gpu` is never read, since a bad address there must be the driver's to refuse.
  void note_copy(Extent target, CUdeviceptr source, bool on_gpu = false);
  // These three also tell BuiltTables.
  void forget(Extent overwritten);
  void hand_out(Extent block);  // By a pool.
  void release(Extent allocation);
  // A kernel reaches its module's variables with no argument at all, and cuFFT keeps a pointer in
  // one. So what a variable points to is named by every launch.
  void add_variable(const void* module, Extent variable);
  void forget_variables(const void* module);
  // Appends to `words` the contents of each table that one of them points into, uploaded or built.
  void follow(std::vector<std::uint64_t>& words);

 private:
  struct Region {
    CUdeviceptr end;
    std::map<CUdeviceptr, std::uint64_t> pointers;  // By where they are stored.
    std::uint64_t followed_in = 0;
  };
  using Regions = std::map<CUdeviceptr, Region>;

  bool empty() const { return high_ == 0; }
  void forget_uploads(Extent range);
  void follow_uploads(std::vector<std::uint64_t>& words);
  bool may_hold(std::uint64_t word) const { return word >= low_ && word < high_; }
  Region* region_at(std::uint64_t address);
  Regions::iterator first_touching(CUdeviceptr address);
  void erase(Extent range);
  void insert(Extent range, Region region);
  void changed(Extent range);
  void read_variables();

  std::mutex mutex_;
  Regions regions_;
  struct Variable {
    Bytes size;
    const void* module;
  };
  std::map<CUdeviceptr, Variable> variables_;
  std::vector<std::uint64_t> in_variables_;
  std::atomic<bool> any_in_variables_{false};
  std::uint64_t walks_ = 0;
  std::atomic<std::uint64_t> low_{0};
  std::atomic<std::uint64_t> high_{0};
};

}  // namespace oversub
