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

constexpr Duration kSamplingPeriod = 5ms;

// Arrays in use are no better off in a file than those that they would make room for.
Bytes room_beside_arrays_in_use(const State& state, Bytes cold) {
  return excess(largest_window(state), excess(state.movable_held, cold));
}

Duration own_cpu_time() { return time_on(CLOCK_THREAD_CPUTIME_ID); }

}  // namespace

void WorkingSetMeter::note(const Arrival& arrival, const ReadSizer& sizer) {
  if (since(std::exchange(arrived_at_, Clock::now())) > kLongestRead) {
    sample_ = {};
    watch_.reset();
  }
  Segment& segment = *arrival.segment.get();
  const Region& region = *arrival.segment.region;
  const bool is_random = region.is_random && region.read_size != ReadSize::kHuge;
  const Bytes window = is_random ? sizer.in_random_use() : arrival.window_to_stay;
  // Each of the forks that share an array would claim a window for the same pages.
  const bool counts = !segment.file().is_inherited() && (is_random || could_have(window));
  if (arrival.is_first) segment.refaults = counts && segment.evicted_at ? segment.refaults + 1 : 0;
  const Bytes bytes = sizer.weight_of(arrival);
  sample_.arrived += bytes;
  // A temporary is written, and read once.
  if (!counts || (segment.refaults < 2 && !is_random)) return;
  sample_.refaulted += bytes;
  if (is_random) sample_.random += bytes;
  sample_.mean_window += (window - sample_.mean_window) * bytes / sample_.refaulted;
}

// One lap of refaults starts a watch, which lasts for two more.
std::optional<WorkingSet> WorkingSetMeter::judge(const State& state) {
  largest_window_ = largest_window(state);
  const Instant now = Clock::now();
  const Duration passed = now - sample_.began_at;
  const auto size = std::min(static_cast<Bytes>(sample_.mean_window), largest_window_);
  if (watch_) sample_threads(*watch_);
  if (sample_.arrived < std::max(watch_ ? 2 * size : size, kSmallestSample) ||
      (watch_ && passed < kShortestWatch)) {
    return std::nullopt;
  }
  const Sample sample = std::exchange(sample_, {});
  const auto watch = std::exchange(watch_, std::nullopt);
  if (sample.refaulted < sample.arrived / 2 || now < next_watch_) return std::nullopt;

  // The oldest pages go first, in use or not, so what streams past needs room too.
  const Bytes wanted = size + size / 2;
  Bytes room = room_beside_arrays_in_use(state, 0);
  const Duration began = own_cpu_time();
  if (!watch) {
    watch_ = Watch{};
    if (const Arrays::Lock lock; room < wanted) Arrays::instance().mark_cold();
    watch_->cost = own_cpu_time() - began;
    return std::nullopt;
  }
  const bool thrashes = mostly_waited(*watch, passed, state);
  if (thrashes && room < wanted) room = room_beside_arrays_in_use(state, cold_bytes());
  // The eighth is for the error in `size`. At random, each part that stays spares misses.
  const bool helps = room >= size + size / 8 || (sample.random > sample.refaulted / 2 &&
                                                 room > plan_for(state).window + size / 32);
  if (!thrashes || !helps) {
    // The next watch would probably find the same, and a large process is slow to examine.
    next_watch_ = now + 100 * (watch->cost + own_cpu_time() - began);
    return std::nullopt;
  }
  const double laps = static_cast<double>(sample.refaulted) / size;
  return WorkingSet{std::min(wanted, room), std::chrono::duration_cast<Duration>(passed / laps)};
}

WorkingSetMeter::Threads WorkingSetMeter::read_threads() {
  std::vector<pid_t> ids;
  for_each_program_thread([&](pid_t thread) { ids.push_back(thread); });
  Threads threads;
  for (const pid_t thread : ids) threads[thread] = {page_faults_of(thread), user_time_of(thread)};
  return threads;
}

void WorkingSetMeter::sample_threads(Watch& watch) {
  const Duration passed = since(watch.sampled_at);
  if (passed < kSamplingPeriod) return;
  watch.sampled_at += passed;
  for (auto& [thread, use] : watch.threads) {
    const auto blocked = blocked_in(thread);
    if (blocked && blocked->call.number >= 0) use.asleep += passed;
  }
}

// For its pages, and so much that the processes would be twice as fast even one at a time. Threads
// that have no faults, such as an event loop, would hide that the others get nowhere.
bool WorkingSetMeter::mostly_waited(const Watch& watch, Duration passed, const State& state) {
  const double paused = seconds_paused() - watch.seconds_paused;  // It looks like sleep.
  Duration most_run{};
  bool is_awake = false;
  for (const auto& [thread, use] : read_threads()) {
    const auto found = watch.threads.find(thread);
    const ThreadUse was = found == watch.threads.end() ? ThreadUse{} : found->second;
    if (use.faults == was.faults) continue;
    most_run = std::max(most_run, use.in_user_code - was.in_user_code);
    is_awake |= seconds(was.asleep) - paused < seconds(passed) / 2;
  }
  return is_awake && 2 * (1 + state.other_processes.streaming) * most_run < passed;
}

}  // namespace oversub::host
