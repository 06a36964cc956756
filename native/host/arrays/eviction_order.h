#pragma once

#include <span>

#include "host/arrays/arrival.h"
#include "host/watchdog/plan.h"

namespace oversub::host {

// Which segments leave the cache first: as a rule, the oldest. But under that rule a loop over
// more than fits would find nothing of its last lap. So what a pass brings back from the disk
// leaves again as soon as it has been used, for as long as the program uses the rest too. Arrays
// that are read at random, and so are dear to bring back, stay longest.
//
// For the evictor's thread only, with the lock of the arrays.
class EvictionOrder {
 public:
  void note(std::span<const Arrival>, Bytes cached, const Plan&);
  void sort(std::vector<SegmentRef>& cached, const Plan&);

  void send_to_back(Segment& segment) { segment.arrived_at = ++now_, segment.is_passing = false; }

  // How much has come into the cache since it did.
  Bytes age_of(const Segment& segment) const { return now_ - segment.arrived_at; }

  // The part of the window that arrays in random use leave.
  Bytes room_for_passes() const { return room_for_passes_; }

 private:
  enum class Rank { kPassing, kOrdinary, kRandom, kWanted, kNew };

  Bytes windows_wanted(const Segment&) const;
  Rank rank_of(const SegmentRef&, Bytes newest, const Plan&) const;
  void check_probe();
  void start_probe(std::span<const SegmentRef> ordinary, const Plan&);
  void go_by_age_for_a_while(const Plan&);

  Bytes room_for_passes_ = 0;
  Bytes random_ = 0;

  // Times are in bytes that have come into the cache.
  Bytes now_ = 0;
  Bytes by_age_until_ = 0;
  Bytes windows_by_age_ = 1;

  // An old segment that has been unmapped but is still cached, to see whether it is in use.
  SegmentRef probe_;
  Bytes probed_at_ = 0;
  std::size_t probes_ = 0;
};

}  // namespace oversub::host
