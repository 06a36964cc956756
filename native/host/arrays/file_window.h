#pragma once

#include <vector>

#include "base/wakeup.h"
#include "host/arrays/region.h"
#include "host/arrays/working_set.h"

namespace oversub::host {

// The cached part of the file-backed arrays. What came in first goes out first. Used by the
// evictor's thread only, which holds no lock while it waits for the disk.
class FileWindow {
 public:
  // Finds what is cached, and has passes read ahead within a part of `window`. Returns the bytes.
  // The meter hears of what has come in.
  Bytes survey(Bytes window, WorkingSetMeter&);

  // Starts to write all but the newest `keep` bytes, `at_most` a call. Returns whether more is
  // left.
  bool write_behind(Bytes keep, Bytes at_most);

  void evict(Bytes bytes);

  // From the last survey. Since a fork, other processes may count some of the same cache.
  Bytes cached_and_counted_here() const { return cached_here_; }
  Bytes size_counted_elsewhere() const { return size_elsewhere_; }

 private:
  void survey_segment(const SegmentRef&, bool thorough, WorkingSetMeter&);
  void find_passes(Bytes budget);
  void start_writing(const SegmentRef&);
  void evict_segment(const SegmentRef&);

  std::vector<SegmentRef> oldest_first_;
  Bytes cached_ = 0;
  Bytes cached_here_ = 0;
  Bytes evicted_ = 0;
  // All that has been evicted or was cached, at the end of the last survey.
  Bytes seen_ = 0;
  Bytes size_elsewhere_ = 0;
  Instant looked_for_unmapped_at_ = Clock::now();
  std::uint64_t surveys_ = 0;
};

}  // namespace oversub::host
