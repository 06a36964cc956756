#pragma once

#include <vector>

#include "pager/pager.h"

namespace oversub {

// A kernel can store a pointer for a later one, and the hook cannot see it do so. So a thread's
// recent operands stay mapped: all of those that a likely table builder named, and others, newest
// first, as far as that is cheap. Holding them all would pin a whole loop's data.
class Holds {
 public:
  // A table that one launch builds is used within this many.
  static constexpr std::uint64_t kLaunches = 16;

  // Takes note of a launch's operands, and appends those that are held from earlier ones.
  void apply(std::vector<Operand>& operands, bool may_build_table, Bytes allowance);
  void clear() { holds_.clear(); }

 private:
  struct Hold {
    Extent extent;
    std::uint64_t named_in;
    std::uint64_t firm_until;  // It is held up to this launch, however large it is.
  };

  std::uint64_t oldest_affordable_age(Bytes allowance) const;
  void remember(Extent extent, std::uint64_t firm_until);

  std::vector<Hold> holds_;  // In order of extent.
  std::uint64_t launches_ = 0;
};

}  // namespace oversub
