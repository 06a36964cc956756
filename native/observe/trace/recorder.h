#pragma once

#include <mutex>

#include "base/brief_lock.h"
#include "base/function_ref.h"
#include "base/own_memory.h"
#include "base/wakeup.h"
#include "observe/trace/file.h"
#include "observe/trace/journal.h"

namespace oversub::trace {

// Gets a journal into its file, with a thread that writes and one that samples. The sampler takes
// the pager's locks, so it is kept apart: a job that hangs still has its last events written.
// Thread-safe. Never destroyed, since any thread may be about to record.
class Recorder {
 public:
  Recorder(std::string path, Bytes limit);
  // Makes the file, and starts the threads. Throws std::exception.
  void open();
  void close();
  Bytes limit() const { return limit_; }

  // Runs `change(journal)` under the lock.
  template <class Change>
  auto edit(Change change) {
    const OwnMemoryOnly own_memory;
    std::unique_lock lock(mutex_);
    while (journal_.is_full()) [[unlikely]] {
      lock.unlock();
      open_if_forked();
      flush();
      lock.lock();
    }
    return change(journal_);
  }

  // In a forked child, the first event makes the file.
  void open_if_forked() {
    if (awaits_event_.load(std::memory_order_relaxed)) open_in_child();
  }
  // Writes now what would be written soon, while that takes a negligible share of the time. So a
  // program that dies loses its last few allocations only if it was making thousands a second.
  void flush_if_cheap(Instant now) {
    if (now >= next_cheap_flush_.load(std::memory_order_relaxed)) [[unlikely]]
      flush_on_credit();
  }
  // Makes the change and writes it, or gives up if the locks stay held: for a signal handler too.
  void write_through(FunctionRef<void(Journal&)> change);

  void before_fork() { mutex_.lock(); }
  void after_fork_in_parent() { mutex_.unlock(); }
  Recorder* after_fork_in_child();

  static std::atomic<void (*)()> take_snapshot;

 private:
  [[gnu::cold, gnu::noinline]] void open_in_child();
  [[gnu::cold, gnu::noinline]] void flush();
  [[gnu::cold, gnu::noinline]] void flush_on_credit();
  // Both locks are held, and the journal's is released early.
  void write(std::unique_lock<BriefLock>& journal_lock);
  void keep_writing();
  void keep_sampling();
  void sample(bool is_last);

  const std::string path_;
  const Bytes limit_;
  const Instant zero_ = Clock::now();
  std::atomic<bool> awaits_event_{false};
  std::atomic<Instant> next_cheap_flush_{};
  std::atomic<std::uint64_t> lost_messages_{0};

  std::mutex file_mutex_;  // Taken before `mutex_`.
  std::optional<File> file_;
  Journal::Batch batch_;
  format::Progress written_{};
  bool is_closed_ = false;

  BriefLock mutex_;
  Journal journal_;

  Notification closing_;
};

}  // namespace oversub::trace
