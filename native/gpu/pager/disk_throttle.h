#pragma once

#include <condition_variable>
#include <mutex>

#include "base/bytes.h"

namespace oversub {

// Lets onto the disk only as many transfers as keep it busy, while the next waits fully prepared.
// A disk shares its time among all that it is given, so they would otherwise end together, and
// leave it idle while their successors are mapped.
class Turnstile {
 public:
  class Turn {
   public:
    Turn(Turnstile& turnstile, Bytes size) : turnstile_(turnstile), size_(size) {
      std::unique_lock lock(turnstile.mutex_);
      turnstile.left_.wait(lock,
                           [&] { return turnstile.count_ < 2 || turnstile.bytes_ < kEnough; });
      ++turnstile.count_;
      turnstile.bytes_ += size;
    }
    ~Turn() {
      std::lock_guard lock(turnstile_.mutex_);
      --turnstile_.count_;
      turnstile_.bytes_ -= size_;
      turnstile_.left_.notify_all();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Turnstile& turnstile_;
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
