#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "driver/driver.h"

namespace oversub::tune {

// Times a sample of the program's launches on the GPU, with a pair of events that is read once it
// has passed. It never waits. A pair costs about as much as two launches, so each kernel is timed
// its first few times, and then once for every few milliseconds that it has run.
// Thread-safe, and never destroyed.
class Timers {
 public:
  struct Timer {
    std::uint64_t number;
    std::uint64_t kernel;
    CUcontext context;
    CUevent start, stop;
  };

  static Timers& instance();

  // Counts a launch. `kernel` is a hash of the function and its grid. Takes no lock.
  bool is_due(std::uint64_t kernel);
  // Nothing if timing has taken its share of the program's time, or the driver refuses.
  std::optional<Timer> start(std::uint64_t kernel, CUcontext context, CUstream stream);
  bool stop(const Timer& timer, CUstream stream);
  // For a timer that was stopped, once the trace has its launch; or else for one that was not.
  void await(const Timer& timer);
  void cancel(const Timer& timer);

  // Writes the times of those that have passed.
  void collect();
  // A context may be about to go, with its events.
  void forget_events();

 private:
  // Threads may race for one of these, and at worst a launch more or less is timed.
  struct Schedule {
    std::atomic<std::uint64_t> kernel;
    std::atomic<std::int32_t> launches_to_skip;
    std::atomic<std::uint32_t> times_timed;
    std::atomic<std::uint32_t> longest_skip;
  };

  Schedule& schedule_of(std::uint64_t kernel) { return schedules_[kernel % schedules_.size()]; }
  bool take_allowance();
  void note_timed(Schedule& schedule);
  std::optional<Timer> unused_timer(CUcontext context);
  void collect_passed();

  std::array<Schedule, 4096> schedules_{};
  std::atomic<bool> any_running_{false};

  std::mutex mutex_;
  std::deque<Timer> running_;
  std::vector<Timer> unused_;
  std::uint64_t timers_ = 0;
  std::uint64_t forgotten_up_to_ = 0;
  Instant allowance_used_until_{};
};

}  // namespace oversub::tune
