#include "host/arrays/stalls.h"

#include <map>
#include <thread>

#include "base/exemption.h"
#include "base/observers.h"
#include "base/own_threads.h"
#include "base/wakeup.h"
#include "host/arrays/copy_hints.h"
#include "host/arrays/disk_traffic.h"
#include "host/arrays/stall_warning.h"
#include "host/threads/pause.h"
#include "host/threads/program_threads.h"

namespace oversub::host {
namespace {

constexpr Duration kLongestBetweenSurveys = 250ms;
constexpr Duration kShortestPeriod = 5ms;
// Faults that come later than this after the arrays' last ones are of other files.
constexpr Duration kWatchAfterArrival = 500ms;

constinit Wakeup g_arrival;
constinit std::atomic<Instant> g_arrived_at{};
constinit std::atomic<bool> g_is_watching{false};
constinit std::atomic<double> g_seconds_lost{0};

struct Reading {
  ThreadTimes times;
  // Where it was last seen when it was not running.
  bool waits_for_pages = false;
};

// Between two readings, in seconds.
struct Use {
  double awake = 0;
  double in_faults = 0;  // Waiting for the disk, or running the kernel's part.
  double queued = 0;     // For a processor, other than after a fault.

  void operator+=(const Use& more) {
    awake += more.awake, in_faults += more.in_faults, queued += more.queued;
  }
};

Use use_between(const Reading& before, Reading& now, pid_t thread, double passed,
                bool disk_is_read) {
  const bool has_missed = now.times.major_faults != before.times.major_faults;
  if (now.times.state == 'D') {
    const auto blocked = has_missed ? std::nullopt : blocked_in(thread);
    now.waits_for_pages = !blocked || blocked->call.number < 0;
  } else {
    now.waits_for_pages = now.times.state == 'R' && has_missed;
  }
  const double ran = seconds(now.times.running - before.times.running);
  const double queued = seconds(now.times.queued - before.times.queued);
  const double waited = now.waits_for_pages ? std::max(passed - ran - queued, 0.0) : 0;
  // The kernel's own work is half of a small read, and most of a write to what was read ahead. But
  // ordinary memory too must be zeroed when it is first filled.
  const bool has_paged =
      disk_is_read && (has_missed || now.times.minor_faults != before.times.minor_faults);
  const double lost =
      waited + (has_paged ? seconds(now.times.in_kernel - before.times.in_kernel) : 0);
  // Each miss also sends it to the back of the processor's queue.
  const double share = ran + waited > 0 ? std::min(lost / (ran + waited), 1.0) : 0;
  return {ran + queued + waited, lost + share * queued, (1 - share) * queued};
}

// Gives what a total has grown by since the last call.
class Growth {
 public:
  double of(double total) { return total - std::exchange(last_, total); }

 private:
  double last_ = 0;
};

class StallMeter {
 public:
  void run() {
    prefer_short_turns();
    for (;;) {
      const auto ticket = g_arrival.ticket();
      g_is_watching = false;
      if (!is_wanted()) g_arrival.wait(ticket, 1h);
      g_is_watching = true;
      try {
        watch();
      } catch (const std::bad_alloc&) {
        std::this_thread::sleep_for(kWatchAfterArrival);
      }
    }
  }

 private:
  static bool is_wanted() { return since(g_arrived_at) < kWatchAfterArrival; }

  void watch() {
    readings_.clear();
    while (is_wanted() || is_stall_warning_due()) {
      const Duration start = time_on(CLOCK_THREAD_CPUTIME_ID);
      sample();
      const Duration cost = time_on(CLOCK_THREAD_CPUTIME_ID) - start;
      hook_copies_if_hinted();
      std::this_thread::sleep_for(std::max(kShortestPeriod, 100 * cost));
    }
  }

  void sample() {
    const double passed =
        clock_.of(seconds(Clock::now().time_since_epoch())) - paused_.of(seconds_paused());
    const double in_hints = in_hints_.of(seconds(time_in_copy_hints()));
    const double in_own_threads = in_own_threads_.of(seconds(time_in_own_threads()));
    const bool is_first = readings_.empty();
    pid_t worst = 0;
    const Use use = read_threads(passed, worst);
    // Reads that a copy asks for need no fault. And paging takes processors from the program.
    const double lost = std::max(use.in_faults, in_hints) + std::min(use.queued, in_own_threads);
    if (!is_first && passed > 0) g_seconds_lost += lost / std::max(use.awake / passed, 1.0);
    judge_stalls(seconds_stalled(), worst);
    observers().host_arrays_paged();
  }

  // `worst` is set to the thread that has lost most, if any has.
  Use read_threads(double passed, pid_t& worst) {
    std::vector<pid_t> threads;
    for_each_program_thread([&](pid_t thread) { threads.push_back(thread); });
    if (read_.of(disk_traffic().read) > 0) read_at_ = Clock::now();
    const bool disk_is_read = since(read_at_) < kLongestBetweenSurveys;
    const auto earlier = std::exchange(readings_, {});
    Use all;
    double most = 0;
    for (const pid_t thread : threads) {
      const auto before = earlier.find(thread);
      const bool is_known = before != earlier.end();
      // Most threads sleep, and this tells so without opening a file.
      if (is_known && !before->second.waits_for_pages &&
          time_on(cpu_clock_of(thread)) == before->second.times.running) {
        readings_.insert(*before);
        continue;
      }
      Reading& reading = readings_[thread] = {times_of(thread)};
      if (!is_known || reading.times.running < before->second.times.running) continue;
      const Use use = use_between(before->second, reading, thread, passed, disk_is_read);
      all += use;
      if (use.in_faults > most) most = use.in_faults, worst = thread;
    }
    return all;
  }

  std::map<pid_t, Reading> readings_;
  Growth clock_, paused_, in_hints_, in_own_threads_, read_;
  Instant read_at_;
};

}  // namespace

bool start_stall_meter() {
  return start_own_thread("oversub-stalls", [] { StallMeter().run(); });
}

void wake_stall_meter() {
  g_arrived_at = Clock::now();
  if (!g_is_watching) g_arrival.notify();
}

double seconds_stalled() { return g_seconds_lost + seconds_paused(); }

void forget_stalls_after_fork() {
  g_seconds_lost = 0;
  g_arrived_at = Instant{};
  g_is_watching = false;
  forget_stall_history();
}

}  // namespace oversub::host
