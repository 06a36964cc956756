#pragma once

#include <map>
#include <span>

#include "host/arrays/arrival.h"

namespace oversub::host {

// Finds which pages the program has missed, in a few of the segments that have small reads.
// For the evictor's thread only, with the lock of the arrays.
class MissSampler {
 public:
  void note(std::span<const Arrival>, const ReadCosts&);
  void clear() { *this = {}; }

  // Of all the reads since the sample began.
  Bytes cost() const { return cost_; }
  // For the regions that have any.
  std::map<Region*, MissSample> misses(const ReadCosts&) const;

 private:
  struct Sampled {
    SegmentRef segment;
    std::vector<bool> was_cached;  // Empty if none was.
    Bytes arrived = 0;
  };

  std::map<std::pair<Region*, std::size_t>, Sampled> segments_;
  Bytes cost_ = 0;
};

}  // namespace oversub::host
