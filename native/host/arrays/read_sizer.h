#pragma once

#include <map>
#include <span>

#include "host/arrays/eviction_order.h"
#include "host/arrays/miss_sampler.h"
#include "host/watchdog/plan.h"

namespace oversub::host {

// Fits the size of each region's reads to the way in which the program uses it. Large reads hide
// which pages are wanted, so a region whose misses form no pass reads single pages for a moment.
// For the evictor's thread only, with the lock of the arrays.
class ReadSizer {
 public:
  void note(std::span<const Arrival>, const EvictionOrder&, const State&, const Plan&);

  // Reads may be far too small just now, so surveys should come quickly.
  bool is_deciding() const { return Clock::now() < deciding_until_; }
  // The size of the regions that have lately missed in small reads.
  Bytes in_random_use() const { return in_random_use_; }
  // Its bytes or, in random use, what huge reads would have brought in the time that it took.
  Bytes weight_of(const Arrival&) const;

 private:
  static constexpr Duration kBetweenTrials = 125ms;

  void suspect(const Arrival&);
  void start_trial_if_due(Bytes window);
  void judge_sample();
  // Returns whether its size has changed.
  bool judge(Region&, const MissSample&, bool is_scattered);
  void end_trial();
  void spare_the_reserve(const State&);
  void read_whole_what_fits(const EvictionOrder&, const Plan&);
  void put_small_reads_in_force();

  ReadCosts costs_{kPageSize};
  bool has_measured_cluster_ = false;

  std::map<std::shared_ptr<Region>, Bytes> suspects_;
  Instant suspected_at_, tried_at_;
  Duration between_trials_ = kBetweenTrials;

  MissSampler sampler_;
  Instant next_sample_, deciding_until_;
  // What comes just after a change may be from reads that were under way.
  bool has_just_changed_ = false;

  bool is_sparing_ = false;
  Bytes in_random_use_ = 0;
};

}  // namespace oversub::host
