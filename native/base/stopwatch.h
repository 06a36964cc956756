#pragma once

#include <atomic>

#include "base/clock.h"

namespace oversub {

// Adds up spans of time. One thread starts and stops it, and any may read it, with no lock.
class Stopwatch {
 public:
  void start() { state_ = (total() - Clock::now().time_since_epoch()).count() | kRunning; }
  void stop() { state_ = total().count() & ~kRunning; }

  bool is_running() const { return state_ & kRunning; }
  Duration total() const {
    const Duration::rep state = state_;
    return Duration(state) + (state & kRunning ? Clock::now().time_since_epoch() : Duration{});
  }

 private:
  static constexpr Duration::rep kRunning = 1;

  // While it runs, the total less the clock's reading.
  std::atomic<Duration::rep> state_{0};
};

}  // namespace oversub
