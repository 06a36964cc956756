#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

#include "common/clock.h"

namespace oversub {

// An event count. Unlike a condition variable it has no lock, so it is safe in a signal handler, in
// a thread that may be paused, and across fork.
class Wakeup {
 public:
  // Take a ticket, check the condition, then wait: a notification in between is not lost.
  std::uint32_t ticket() const { return count_; }

  void wait(std::uint32_t ticket, std::chrono::nanoseconds at_most) {
    const timespec timeout{at_most.count() / 1'000'000'000, at_most.count() % 1'000'000'000};
    syscall(SYS_futex, &count_, FUTEX_WAIT_PRIVATE, ticket, &timeout);
  }

  void notify() {
    ++count_;
    syscall(SYS_futex, &count_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

 private:
  std::atomic<std::uint32_t> count_{0};
};

}  // namespace oversub
