#pragma once

#include <array>
#include <condition_variable>
#include <mutex>

#include "base/bytes.h"

namespace oversub {

// Lets onto the disk only as many transfers as keep it busy, while the next waits fully prepared.
// A disk shares its time among all that it is given, so they would otherwise end together, and
// leave it idle while their successors are mapped.
//
// Series of small writes take turns with the large transfers, behind one of which each write would
// otherwise queue.
class DiskThrottle {
 public:
  enum Kind { kRead, kWrite, kSmallWrites };

  class Permit {
   public:
    Permit(DiskThrottle& throttle, Kind kind, Bytes size)
        : throttle_(throttle), kind_(kind), size_(size) {
      std::unique_lock lock(throttle.mutex_);
      Load& load = throttle.loads_[kind];
      ++load.waiting;
      throttle.left_.wait(lock, [&] { return throttle.admits(kind); });
      --load.waiting;
      ++load.count;
      load.bytes += size;
    }
    ~Permit() {
      std::lock_guard lock(throttle_.mutex_);
      --throttle_.loads_[kind_].count;
      throttle_.loads_[kind_].bytes -= size_;
      throttle_.small_went_last_ = kind_ == kSmallWrites;
      throttle_.left_.notify_all();
    }
    Permit(const Permit&) = delete;
    Permit& operator=(const Permit&) = delete;

   private:
    DiskThrottle& throttle_;
    const Kind kind_;
    const Bytes size_;
  };

 private:
  static constexpr Bytes kEnough = 64 * kMiB;

  struct Load {
    int waiting = 0, count = 0;
    Bytes bytes = 0;
  };

  bool admits(Kind kind) const {
    const Load &reads = loads_[kRead], &writes = loads_[kWrite], &small = loads_[kSmallWrites];
    if (kind == kSmallWrites) {
      return reads.count + writes.count == 0 &&
             (!small_went_last_ || reads.waiting + writes.waiting == 0);
    }
    return small.count == 0 && (small_went_last_ || small.waiting == 0) &&
           (loads_[kind].count < 2 || loads_[kind].bytes < kEnough);
  }

  std::mutex mutex_;
  std::condition_variable left_;
  std::array<Load, 3> loads_;
  bool small_went_last_ = false;
};

}  // namespace oversub
