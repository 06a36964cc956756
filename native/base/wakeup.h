#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

#include "base/clock.h"

namespace oversub {

// An event count. Unlike a condition variable it has no lock, so it is safe in a signal handler, in
// a thread that may be paused, and across fork.
template <int kFutexFlags>
class EventCount {
 public:
  // Take a ticket, check the condition, then wait: a notification in between is not lost.
  std::uint32_t ticket() const { return count_; }

  void wait(std::uint32_t ticket, std::chrono::nanoseconds at_most) {
    const timespec timeout{at_most.count() / 1'000'000'000, at_most.count() % 1'000'000'000};
    syscall(SYS_futex, &count_, FUTEX_WAIT | kFutexFlags, ticket, &timeout);
  }

  void notify() {
    ++count_;
    syscall(SYS_futex, &count_, FUTEX_WAKE | kFutexFlags, INT_MAX);
  }

 private:
  std::atomic<std::uint32_t> count_{0};
};

using Wakeup = EventCount<FUTEX_PRIVATE_FLAG>;
// For memory that several processes map.
using SharedWakeup = EventCount<0>;

// Is set once.
class Notification {
 public:
  void set() {
    is_set_ = true;
    changed_.notify();
  }

  // Whether it is set.
  bool wait(Duration at_most) {
    for (const Instant deadline = Clock::now() + at_most;;) {
      const auto ticket = changed_.ticket();
      const Duration left = deadline - Clock::now();
      if (is_set_ || left <= 0s) return is_set_;
      changed_.wait(ticket, left);
    }
  }

 private:
  std::atomic<bool> is_set_{false};
  Wakeup changed_;
};

}  // namespace oversub
