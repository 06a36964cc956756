#pragma once

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "base/clock.h"

namespace oversub {

// How fast one direction of the bus is, from the copies that have crossed it.
class LinkSpeed {
 public:
  double bytes_per_second() const { return speed_; }
  Bytes bytes_in(Duration time) const { return static_cast<Bytes>(speed_ * seconds(time)); }

  void note(Bytes size, Duration time) {
    bytes_ += size, time_ += time;
    if (bytes_ < kSampleSize || time_ <= Duration{}) return;
    samples_[count_++ % samples_.size()] = bytes_ / seconds(time_);
    bytes_ = 0, time_ = {};
    // Most noise slows a copy down: the driver's lock, or a thread that wakes late.
    auto sorted = samples_;
    const std::size_t known = std::min(count_, sorted.size());
    std::ranges::sort(sorted, std::greater());
    speed_ = sorted[known / 4];
  }

 private:
  // Copies are timed on the CPU, so one alone is too short to time.
  static constexpr Bytes kSampleSize = 256 * kMiB;

  double speed_ = 55e9;  // PCIe 5 x16, until there is a sample.
  Bytes bytes_ = 0;
  Duration time_{};
  std::array<double, 16> samples_{};
  std::size_t count_ = 0;
};

}  // namespace oversub
