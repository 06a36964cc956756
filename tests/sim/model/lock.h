// One lock guards all of the driver's tables. It is held in every call's body, and never in a
// callback, a host function, a wait, or while stream work moves bytes.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace sim {

// State that is never destroyed: stream threads and callers' exit handlers may still need it.
template <class T>
T& immortal() {
  static T& value = *new T();
  return value;
}

inline std::mutex driver_lock;

struct Locked {
  std::lock_guard<std::mutex> guard{driver_lock};
};

struct Unlocked {
  Unlocked() { driver_lock.unlock(); }
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() { driver_lock.lock(); }
};

// A condition variable for callers that hold the driver's lock.
class Signal {
 public:
  void notify() { condition_.notify_all(); }

  void wait(auto ready) {
    std::unique_lock held(driver_lock, std::adopt_lock);
    condition_.wait(held, ready);
    held.release();
  }

  bool wait_for(std::chrono::milliseconds limit, auto ready) {
    std::unique_lock held(driver_lock, std::adopt_lock);
    bool result = condition_.wait_for(held, limit, ready);
    held.release();
    return result;
  }

 private:
  std::condition_variable condition_;
};

}  // namespace sim
