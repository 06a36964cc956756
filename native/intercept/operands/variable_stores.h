#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "intercept/operands/kernels.h"

namespace oversub {

// A kernel can also store an address in a variable of its module, which cannot be searched: the
// driver does not list variables. A launch of a single warp can do little else with an array. So
// the module's other kernels name what it was last given, until the array's life ends. Thread-safe,
// and never destroyed.
class VariableStores {
 public:
  static VariableStores& instance();

  void note_launch(const KernelTraits& kernel, std::span<const std::uint64_t> words);
  void follow(const KernelTraits& kernel, std::vector<std::uint64_t>& words);
  // Or a library.
  void forget(const void* module);

 private:
  struct Store {
    const void* kernel;
    std::vector<std::uint64_t> addresses;
    std::uint64_t ticket;
  };

  std::mutex mutex_;
  std::unordered_map<const void*, std::vector<Store>> by_module_;
  std::atomic<bool> empty_{true};
};

}  // namespace oversub
