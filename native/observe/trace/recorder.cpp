#include "observe/trace/recorder.h"

#include <cstring>
#include <thread>

#include "base/notice.h"
#include "base/own_threads.h"
#include "budget/ledger.h"
#include "host/watchdog/gauge.h"
#include "observe/trace/readings.h"

namespace oversub::trace {
namespace {

constexpr Duration kWritePeriod = 25ms;
constexpr Duration kReadingPeriod = 10ms;
constexpr Duration kSnapshotPeriod = 1s;
// Each chore rests this many times as long as it ran.
constexpr int kRestAfterSnapshot = 200;
constexpr int kRestAfterCheapFlush = 500;
// The rest that cheap flushes may owe: they can take 4 ms in a burst.
constexpr Duration kFlushCredit = 2s;

// The holder may be this very thread, under a signal handler, or one that has been paused.
template <class Mutex>
std::unique_lock<Mutex> lock_or_give_up(Mutex& mutex) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    if (mutex.try_lock()) return {mutex, std::adopt_lock};
    std::this_thread::sleep_for(500us);
  }
  return {};
}

// The one that is being written, for its threads.
constinit std::atomic<Recorder*> g_open{nullptr};

}  // namespace

std::atomic<void (*)()> Recorder::take_snapshot{nullptr};

Recorder::Recorder(std::string path, Bytes limit)
    : path_(std::move(path)), limit_(limit), batch_(limit), journal_(limit, zero_) {}

void Recorder::open() {
  {
    std::lock_guard lock(file_mutex_);
    with_own_files([&] { file_.emplace(path_, limit_, zero_); });
  }
  flush();
  g_open = this;
  if (!start_own_thread("oversub-trace", [] { g_open.load()->keep_writing(); }) ||
      !start_own_thread(
          "oversub-sample", [] { g_open.load()->keep_sampling(); }, Files::kProgram)) {
    throw std::runtime_error("cannot write a trace to " + path_ + ": cannot start a thread");
  }
}

void Recorder::open_in_child() {
  if (!awaits_event_.exchange(false)) return;
  try {
    const Exemption exemption;
    open();
  } catch (const std::exception& error) {
    g_on = false;
    alert(error.what());
  }
}

Recorder* Recorder::after_fork_in_child() {
  const Exemption exemption;
  auto* child = new Recorder(path_, limit_);
  child->journal_.inherit(journal_);
  child->awaits_event_ = true;
  return child;
}

void Recorder::close() {
  closing_.set();
  if (awaits_event_.exchange(false)) return;
  const Exemption exemption;
  if (const auto take = take_snapshot.load()) take();
  sample(true);
  std::lock_guard file_lock(file_mutex_);
  written_.ended = true;
  // Into both slots, so that damage to one cannot pass for an earlier end.
  for (int slot = 0; slot < 2; ++slot) {
    std::unique_lock lock(mutex_);
    write(lock);
  }
  is_closed_ = true;
}

void Recorder::flush() {
  const Exemption exemption;
  std::lock_guard file_lock(file_mutex_);
  std::unique_lock lock(mutex_);
  // A forked child's file is on its way.
  if (!file_ && on() && !written_.ended) return;
  write(lock);
}

void Recorder::flush_on_credit() {
  const Instant start = Clock::now(), due = next_cheap_flush_.load(std::memory_order_relaxed);
  flush();
  next_cheap_flush_ = std::max(due, start - kFlushCredit) + kRestAfterCheapFlush * since(start);
}

void Recorder::write_through(FunctionRef<void(Journal&)> change) {
  const Exemption exemption;
  const auto file_lock = lock_or_give_up(file_mutex_);
  auto lock = lock_or_give_up(mutex_);
  if (!lock) return void(++lost_messages_);
  change(journal_);
  if (file_lock && file_) write(lock);
}

void Recorder::write(std::unique_lock<BriefLock>& journal_lock) {
  journal_.take(batch_);
  journal_lock.unlock();
  if (!file_ || is_closed_) return;
  const int errno_before = errno;
  if (!batch_.summary.empty()) file_->append(batch_.summary.seal());
  if (batch_.events.empty() || file_->append(batch_.events.seal())) {
    written_.events += batch_.event_count;
  } else {
    written_.dropped_events += batch_.event_count;
  }
  if (!file_->error()) written_.events_until = batch_.time;

  format::Progress progress = batch_.progress;
  progress.sequence = ++written_.sequence;
  progress.file_size = file_->size();
  progress.events = written_.events;
  if (written_.dropped_events || !progress.dropped_events) {
    progress.events_until = written_.events_until;
  }
  progress.dropped_events += written_.dropped_events;
  progress.dropped_notes += lost_messages_;
  progress.ended = written_.ended;
  progress.write_error = file_->error();
  batch_.state.add(format::kProgress, batch_.time, format::bytes_of(progress));
  file_->replace_state(batch_.state.seal());
  errno = errno_before;
}

void Recorder::keep_writing() {
  bool told_of_limit = false, told_of_error = false, asked_where = false;
  while (!closing_.wait(kWritePeriod)) {
    std::unique_lock file_lock(file_mutex_);
    std::unique_lock lock(mutex_);
    const bool at_limit = !journal_.keeps_events();
    write(lock);
    const int error = file_->error();
    const Bytes size = file_->size();
    file_lock.unlock();
    file_->shed_cache(size);

    if (error && !std::exchange(told_of_error, true)) {
      alert("cannot write more of the trace " + path_ + ": " + std::strerror(error) +
            ". The program goes on");
    }
    if (at_limit && !std::exchange(told_of_limit, true)) {
      notice("the trace is near its limit of " + format_bytes(limit_) +
             " (trace_limit), so it now keeps the timeline and totals, but no single events");
    }
    if (size > 16 * kMiB && !std::exchange(asked_where, true) && file_->is_in_memory()) {
      notice("the trace " + path_ + " is on a filesystem in RAM, and may take " +
             format_bytes(limit_) + " outside the host budget");
    }
  }
}

void Recorder::sample(bool is_last) {
  // The watchdog's figure may be 100 ms old, and another process may have taken that RAM since.
  if (Ledger::instance().host.observed()) host::read_state();
  const Reading reading = take_reading();
  edit([&](Journal& journal) { journal.sample(reading, is_last); });
}

void Recorder::keep_sampling() {
  Instant next_snapshot = Clock::now() + kSnapshotPeriod / 10;
  for (Duration pause{}; !closing_.wait(pause); pause = kReadingPeriod) {
    try {
      const Instant start = Clock::now();
      sample(false);
      const auto take = take_snapshot.load();
      if (!take || start < next_snapshot) continue;
      take();
      next_snapshot = start + std::clamp(kRestAfterSnapshot * since(start), kSnapshotPeriod,
                                         30 * kSnapshotPeriod);
    } catch (const std::bad_alloc&) {
      // The program's shortage is ours too, and passes.
    }
  }
}

}  // namespace oversub::trace
