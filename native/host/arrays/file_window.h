#pragma once

#include <vector>

#include "base/wakeup.h"
#include "host/arrays/eviction_order.h"

namespace oversub::host {

// The cached part of the file-backed arrays. Used by the
// evictor's thread only, which holds no lock while it waits for the disk.
class FileWindow {
 public:
  // Finds what is cached, and has passes read ahead within a part of the window. Returns what has
  // come.
  std::vector<Arrival> survey(const Plan&);

  // Starts to write all but the `keep` bytes that will go last, `at_most` a call. Returns whether
  // more is left.
  bool write_behind(Bytes keep, Bytes at_most);

  void evict(Bytes bytes);

  const EvictionOrder& order() const { return order_; }
  // At the last survey, less what has been evicted since.
  Bytes cached() const { return cached_; }
  // From the last survey. Since a fork, other processes may count some of the same cache.
  Bytes cached_and_counted_here() const { return cached_here_; }
  Bytes size_counted_elsewhere() const { return size_elsewhere_; }

 private:
  std::optional<Arrival> survey_segment(const SegmentRef&, bool thorough);
  void start_writing(const SegmentRef&);
  // False if some pages can be unmapped only while the world is stopped.
  bool unmap(const SegmentRef&, bool world_will_stop);
  void drop(const SegmentRef&);

  EvictionOrder order_;
  std::vector<SegmentRef> next_to_go_;
  Bytes cached_ = 0;
  Bytes cached_here_ = 0;
  Bytes evicted_ = 0;
  // All that has been evicted or was cached, at the end of the last survey.
  Bytes seen_ = 0;
  Bytes size_elsewhere_ = 0;
  Instant looked_for_unmapped_at_ = Clock::now();
  Instant surveyed_at_;
  std::uint64_t surveys_ = 0;
};

}  // namespace oversub::host
