#pragma once

#include <mutex>
#include <thread>

#include "base/clock.h"
#include "base/fork_handlers.h"
#include "base/own_memory.h"

namespace oversub::attribution {

// An index into a table of 4096 shortcuts, which spare a hot path its search or its lock.
constexpr std::size_t hash_to_12_bits(std::uint64_t key) { return key * 0x9e3779b97f4a7c15 >> 52; }

// For a table of what a forked child does not inherit, such as anything on a GPU.
struct EmptyAfterFork {};

// The process's one `Table`, locked for as long as this lives. It is never destroyed, and stays
// usable in a forked child. Its holder takes no other lock.
template <class Table>
class Guarded {
 public:
  Guarded() : lock_(shared().mutex) {}
  // For a thread that others wait for, while the holder may be paused. It may get nothing.
  explicit Guarded(Duration patience) : lock_(shared().mutex, std::try_to_lock) {
    for (const Instant start = Clock::now(); !lock_ && since(start) < patience; lock_.try_lock()) {
      std::this_thread::sleep_for(50us);
    }
  }

  explicit operator bool() const { return lock_.owns_lock(); }
  Table* operator->() const { return &shared().table; }
  Table& operator*() const { return shared().table; }

 private:
  struct Shared {
    Shared() {
      const auto in_child = [] {
        if constexpr (std::is_base_of_v<EmptyAfterFork, Table>) new (&shared().table) Table;
        shared().mutex.unlock();
      };
      on_fork(ForkStage::kAttribution,
              {[] { shared().mutex.lock(); }, [] { shared().mutex.unlock(); }, in_child});
    }
    std::mutex mutex;
    Table table;
  };

  static Shared& shared() {
    static Shared& instance = *new Shared;
    return instance;
  }

  OwnMemoryOnly own_memory_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace oversub::attribution
