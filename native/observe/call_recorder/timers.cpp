#include "observe/call_recorder/timers.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "observe/call_recorder/records.h"

namespace oversub::tune {
namespace {

// On average one timer in this time, which costs about 0.3% of it, and so many at once.
constexpr Duration kPeriod = 4ms;
constexpr int kBurst = 512;
constexpr std::size_t kMostRunning = 512;
// A kernel is timed again when it has run for about this long.
constexpr double kMillisecondsBetween = 16;
constexpr std::uint32_t kTimedAtFirst = 3;
constexpr std::uint32_t kLongestSkip = 4096;

}  // namespace

Timers& Timers::instance() {
  static Timers& timers = *new Timers;
  return timers;
}

bool Timers::is_due(std::uint64_t kernel) {
  constexpr auto relaxed = std::memory_order_relaxed;
  Schedule& schedule = schedule_of(kernel);
  if (schedule.kernel.load(relaxed) != kernel) {
    schedule.kernel = kernel;
    schedule.launches_to_skip = schedule.times_timed = 0;
    schedule.longest_skip = kLongestSkip;
  }
  const std::int32_t to_skip = schedule.launches_to_skip.load(relaxed);
  if (to_skip > 0) schedule.launches_to_skip.store(to_skip - 1, relaxed);
  return to_skip <= 0;
}

bool Timers::take_allowance() {
  const Instant now = Clock::now();
  if (allowance_used_until_ > now) return false;
  allowance_used_until_ = std::max(allowance_used_until_, now - kBurst * kPeriod) + kPeriod;
  return true;
}

void Timers::note_timed(Schedule& schedule) {
  const std::uint32_t doublings =
      2 * std::min<Bytes>(excess(++schedule.times_timed + 1, kTimedAtFirst), 8);
  const std::uint32_t skip = std::min((1u << doublings) - 1, schedule.longest_skip.load());
  // Uneven, or a loop would always have the same one of its launches timed.
  const std::uint64_t scattered = timers_ * 0x9e3779b97f4a7c15 >> 32;
  schedule.launches_to_skip = skip - scattered % (skip / 2 + 1);
}

std::optional<Timers::Timer> Timers::unused_timer(CUcontext context) {
  if (const auto found = std::ranges::find(unused_, context, &Timer::context);
      found != unused_.end()) {
    const Timer timer = std::exchange(*found, unused_.back());
    unused_.pop_back();
    return timer;
  }
  Timer timer{.context = context};
  if (driver().cuEventCreate(&timer.start, 0) != CUDA_SUCCESS) return std::nullopt;
  if (driver().cuEventCreate(&timer.stop, 0) == CUDA_SUCCESS) return timer;
  driver().cuEventDestroy(timer.start);
  return std::nullopt;
}

std::optional<Timers::Timer> Timers::start(std::uint64_t kernel, CUcontext context,
                                           CUstream stream) {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !take_allowance()) return std::nullopt;
  const OwnCalls own;
  collect_passed();
  std::optional<Timer> timer =
      running_.size() < kMostRunning ? unused_timer(context) : std::nullopt;
  if (!timer) return std::nullopt;
  timer->number = ++timers_;
  timer->kernel = kernel;
  note_timed(schedule_of(kernel));
  lock.unlock();  // Recording can block behind a full stream.
  if (driver().cuEventRecord(timer->start, stream) == CUDA_SUCCESS) return timer;
  cancel(*timer);
  return std::nullopt;
}

bool Timers::stop(const Timer& timer, CUstream stream) {
  const OwnCalls own;
  return driver().cuEventRecord(timer.stop, stream) == CUDA_SUCCESS;
}

void Timers::await(const Timer& timer) {
  const std::lock_guard lock(mutex_);
  if (timer.number <= forgotten_up_to_) return;
  running_.push_back(timer);
  any_running_ = true;
}

void Timers::cancel(const Timer& timer) {
  const std::lock_guard lock(mutex_);
  if (timer.number > forgotten_up_to_) unused_.push_back(timer);
}

void Timers::collect() {
  if (!any_running_.load(std::memory_order_relaxed)) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  const OwnCalls own;
  collect_passed();
}

void Timers::collect_passed() {
  for (; !running_.empty(); running_.pop_front()) {
    const Timer& timer = running_.front();
    float milliseconds = 0;
    const CUresult status = driver().cuEventElapsedTime(&milliseconds, timer.start, timer.stop);
    if (status == CUDA_ERROR_NOT_READY) return;
    unused_.push_back(timer);
    if (status != CUDA_SUCCESS || milliseconds <= 0) continue;
    write(Timing{timer.number, static_cast<std::uint64_t>(milliseconds * 1e6)});
    Schedule& schedule = schedule_of(timer.kernel);
    if (schedule.kernel != timer.kernel) continue;
    schedule.longest_skip = std::min<double>(kMillisecondsBetween / milliseconds, kLongestSkip);
  }
  any_running_ = false;
}

void Timers::forget_events() {
  const std::lock_guard lock(mutex_);
  forgotten_up_to_ = timers_;
  if (running_.empty() && unused_.empty()) return;
  const OwnCalls own;
  collect_passed();
  unused_.insert(unused_.end(), running_.begin(), running_.end());
  running_.clear();
  for (const Timer& timer : std::exchange(unused_, {})) {
    driver().cuEventDestroy(timer.start);
    driver().cuEventDestroy(timer.stop);
  }
}

}  // namespace oversub::tune
