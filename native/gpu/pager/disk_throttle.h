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
// A series of small writes goes first, and shares the disk only with its like: each of them would
// otherwise queue behind a large transfer.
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
    if (kind == kSmallWrites) return loads_[kRead].count + loads_[kWrite].count == 0;
    return loads_[kSmallWrites].waiting + loads_[kSmallWrites].count == 0 &&
           (loads_[kind].count < 2 || loads_[kind].bytes < kEnough);
  }

  std::mutex mutex_;
  std::condition_variable left_;
  std::array<Load, 3> loads_;
};

}  // namespace oversub
