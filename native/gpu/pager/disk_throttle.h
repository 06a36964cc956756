#pragma once

#include <condition_variable>
#include <mutex>

#include "base/bytes.h"

namespace oversub {

// Lets onto the disk only as many transfers as keep it busy, while the next waits fully prepared.
// A disk shares its time among all that it is given, so they would otherwise end together, and
// leave it idle while their successors are mapped.
class DiskThrottle {
 public:
  class Permit {
   public:
    Permit(DiskThrottle& throttle, Bytes size) : throttle_(throttle), size_(size) {
      std::unique_lock lock(throttle.mutex_);
      throttle.left_.wait(lock, [&] { return throttle.count_ < 2 || throttle.bytes_ < kEnough; });
      ++throttle.count_;
      throttle.bytes_ += size;
    }
    ~Permit() {
      std::lock_guard lock(throttle_.mutex_);
      --throttle_.count_;
      throttle_.bytes_ -= size_;
      throttle_.left_.notify_all();
    }
    Permit(const Permit&) = delete;
    Permit& operator=(const Permit&) = delete;

   private:
    DiskThrottle& throttle_;
    const Bytes size_;
  };

 private:
  static constexpr Bytes kEnough = 64 * kMiB;

  std::mutex mutex_;
  std::condition_variable left_;
  int count_ = 0;
  Bytes bytes_ = 0;
};

}  // namespace oversub
