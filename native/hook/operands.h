#pragma once

#include <vector>

#include "hook/kernels.h"
#include "pager/pager.h"

namespace oversub {

// Works out which of our memory a call touches. One for each thread, which it remembers for.
class Operands {
 public:
  // A table that one launch builds is used within this many.
  static constexpr std::uint64_t kHeldLaunches = 16;

  void begin(const Pager& pager);
  const std::vector<Operand>& list() const { return list_; }

  bool of_launch() const { return of_launch_; }

  // Exactly these bytes, if they are ours.
  void add_range(Extent range);
  // A launch: whatever its argument words name, directly, through tables, or through recent
  // launches.
  std::vector<std::uint64_t>& words() { return words_; }
  void add_launch(const KernelTraits& kernel);

  // In allocations that these ranges touch, this thread's launches use only these ranges.
  void declare(std::vector<Extent> ranges) { declared_ = std::move(ranges); }

 private:
  struct Hold {
    Extent extent;
    std::uint64_t named_in;
    std::uint64_t firm_until;  // It is held up to this launch, however large it is.
  };

  void add_allocations(std::size_t first_word, std::size_t end_word, Operand::Use use);
  void update_holds(bool firm);

  const Pager* pager_ = nullptr;
  bool of_launch_ = false;
  std::vector<std::uint64_t> words_;
  std::vector<Operand> list_;
  std::vector<Extent> declared_;
  std::vector<Hold> holds_;  // In order of extent.
  std::vector<Hold> merged_;
  std::uint64_t launches_ = 0;
};

}  // namespace oversub
