#pragma once

#include <sys/types.h>

#include <map>
#include <optional>

#include "base/clock.h"
#include "host/arrays/read_sizer.h"
#include "host/threads/pause.h"
#include "host/watchdog/plan.h"

namespace oversub::host {

// What a thrashing program keeps coming back to, in files.
struct WorkingSet {
  Bytes window;  // that it should have
  Duration time_to_read;
};

// Finds it from refaults: evicted pages that come back. For the evictor's thread only.
class WorkingSetMeter {
 public:
  // Needs the lock of the arrays.
  void note(const Arrival&, const ReadSizer&);

  // Nothing unless the program thrashes, and a window that it can have would end that.
  std::optional<WorkingSet> judge(const State&);

 private:
  struct Sample {
    Bytes arrived = 0;
    Bytes refaulted = 0;
    Bytes random = 0;  // The part of that.
    double mean_window = 0;
    Instant began_at = Clock::now();
  };

  struct ThreadUse {
    std::uint64_t faults;
    Duration in_user_code;
    Duration asleep{};  // in system calls since the watch began, by sampling
  };
  using Threads = std::map<pid_t, ThreadUse>;

  struct Watch {
    Threads threads = read_threads();
    double seconds_paused = host::seconds_paused();
    Instant sampled_at = Clock::now();
    Duration cost{};
  };

  bool could_have(Bytes window) const { return window <= largest_window_; }
  static Threads read_threads();
  static void sample_threads(Watch&);
  static bool mostly_waited(const Watch&, Duration passed, const State&);

  Bytes largest_window_ = 0;
  Sample sample_;
  // From the start of the sample, if the one before it was mostly refaults.
  std::optional<Watch> watch_;
  Instant arrived_at_, next_watch_;
};

}  // namespace oversub::host
