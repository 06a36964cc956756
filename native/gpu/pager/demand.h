#pragma once

#include <deque>
#include <vector>

#include "gpu/pager/chunk.h"
#include "gpu/pager/options.h"

namespace oversub {

// What one call needs of one chunk.
struct Want {
  Chunk* chunk;
  bool on_device;  // Otherwise it is enough that the GPU can reach it over the bus.
  bool optional;   // Named on suspicion, and left out if there is no room.
  // kDevice, or kHost for "mapped, wherever it is", or kNone if it is left out.
  Tier goal;
  bool streamed = false;  // It is better off on the host, even if it has no memory yet.

  bool met() const {
    if (goal == Tier::kNone) return true;
    return chunk->reachable() && (goal == Tier::kHost || chunk->home == Tier::kDevice);
  }
};

// Why a call stops waiting: its operands cannot fit, nothing can make way, or earlier work is
// stuck.
enum class Timeout { kOversized, kImmovable, kStalled };

// A call that waits for its operands.
struct Demand {
  std::vector<Want>& wants;
  const Timeline* stream = nullptr;
  // GPU memory that it must leave to others.
  Bytes device_reserve = 0;
  // It has waited long enough: first to take any finished victim, then to settle for the bus.
  bool impatient = false;
  bool over_the_bus = false;
  // All earlier work has finished, and it is other threads' newer calls that keep it waiting.
  bool starved = false;
  bool fits = true;
  // Its chunks alone could take all of host memory, on their way from the disk to the GPU.
  bool fills_host = false;

  // Gives each want a goal within these capacities, moving as little as it can, and sets `fits`.
  void assign(Bytes device_capacity, Bytes host_capacity, bool maps_host);
  void forget_freed();
  bool met() const;
  Bytes required_bytes() const;
  // After so long with no progress. `at_rest` is with nothing running, moving or owed to us.
  std::optional<Timeout> timeout(Duration waited, bool at_rest, const PagerOptions& options) const;
};

// The waiting calls, and the time for which there have been any.
class DemandQueue {
 public:
  void push(Demand& demand);
  void remove(Demand& demand);
  // Gives the next one its turn.
  void rotate() { std::ranges::rotate(queue_, queue_.begin() + 1); }

  bool empty() const { return queue_.empty(); }
  std::size_t size() const { return queue_.size(); }
  // The one that is being served, or null.
  Demand* front() const { return empty() ? nullptr : queue_.front(); }
  Instant waiting_since() const { return waiting_since_; }
  Duration stalled() const { return stalled_ + (empty() ? Duration{} : since(waiting_since_)); }

 private:
  std::deque<Demand*> queue_;
  Instant waiting_since_{};
  Duration stalled_{};
};

}  // namespace oversub
