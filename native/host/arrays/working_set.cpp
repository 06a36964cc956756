#include "host/arrays/working_set.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "host/arrays/arrays.h"
#include "host/arrays/pages.h"
#include "host/threads/program_threads.h"

namespace oversub::host {
namespace {

constexpr Bytes kSmallestSample = 16 * kMiB;
// Linux counts user time in ticks of up to 10 ms.
constexpr Duration kShortestWatch = 100ms;
// A longer gap is the program's own.
constexpr Duration kLongestRead = 1s;

// Arrays in use are no better off in a file than those that they would make room for. The eighth is
// for the error in `size`.
bool fits(Bytes size, const State& state, Bytes cold) {
  const Bytes needed = size + excess(state.movable_held, cold);
  return needed + needed / 8 <= largest_window(state);
}

}  // namespace

void WorkingSetMeter::note_arrival(Bytes bytes, unsigned refaults, Bytes window) {
  if (since(std::exchange(arrived_at_, Clock::now())) > kLongestRead) {
    sample_ = {};
    watched_.reset();
  }
  sample_.arrived += bytes;
  // A temporary is written, and read once.
  if (refaults < 2 || !could_have(window)) return;
  sample_.refaulted += bytes;
  sample_.mean_window += (window - sample_.mean_window) * bytes / sample_.refaulted;
}

// One lap of refaults starts a watch, which lasts for two more.
std::optional<WorkingSet> WorkingSetMeter::judge(const State& state) {
  largest_window_ = largest_window(state);
  const Instant now = Clock::now();
  const Duration passed = now - sample_.began_at;
  const auto size = static_cast<Bytes>(sample_.mean_window);
  if (sample_.arrived < std::max(watched_ ? 2 * size : size, kSmallestSample) ||
      (watched_ && passed < kShortestWatch)) {
    return std::nullopt;
  }
  const Sample sample = std::exchange(sample_, {});
  const auto watched = std::exchange(watched_, std::nullopt);
  if (sample.refaulted < sample.arrived / 2 || now < next_watch_) return std::nullopt;

  if (!watched) {
    watched_ = read_threads();
    if (const Arrays::Lock lock; !fits(size, state, 0)) Arrays::instance().mark_cold();
    return std::nullopt;
  }
  const Duration spent_before = time_on(CLOCK_THREAD_CPUTIME_ID);
  if (!mostly_waited(*watched, passed, state) ||
      !(fits(size, state, 0) || fits(size, state, cold_bytes()))) {
    // The next watch would probably find the same, and a large process is slow to examine.
    next_watch_ = now + 100 * (time_on(CLOCK_THREAD_CPUTIME_ID) - spent_before);
    return std::nullopt;
  }
  const double laps = static_cast<double>(sample.refaulted) / size;
  return WorkingSet{size, std::chrono::duration_cast<Duration>(passed / laps)};
}

WorkingSetMeter::Threads WorkingSetMeter::read_threads() {
  std::vector<pid_t> ids;
  for_each_program_thread([&](pid_t thread) { ids.push_back(thread); });
  Threads threads;
  for (const pid_t thread : ids) threads[thread] = {page_faults_of(thread), user_time_of(thread)};
  return threads;
}

// So much that the processes would be twice as fast even one at a time. Threads that have no
// faults, such as an event loop, would hide that the others get nowhere.
bool WorkingSetMeter::mostly_waited(const Threads& before, Duration passed, const State& state) {
  std::optional<Duration> most;
  for (const auto& [thread, use] : read_threads()) {
    const auto found = before.find(thread);
    const ThreadUse was = found == before.end() ? ThreadUse{} : found->second;
    if (use.faults > was.faults) {
      most = std::max(most.value_or(0s), use.in_user_code - was.in_user_code);
    }
  }
  return most && 2 * (1 + state.other_processes.streaming) * *most < passed;
}

}  // namespace oversub::host
