#pragma once

#include "gpu/overflow_guard.h"
#include "gpu/pager/chunks.h"
#include "gpu/pager/demand.h"
#include "gpu/pager/monitor.h"
#include "gpu/pager/options.h"

namespace oversub {

struct MemoryInfo {
  Bytes free;
  Bytes total;
};

// How the driver's own allocations count against the device budget. They cannot move, so those
// that are never refused count only as far as they leave the pager half of the rest.
enum class Charge { kInFull, kUpToHalf };

// How much each tier may hold, by the budgets, the card, and the needs of other GPUs and processes.
class Limits {
 public:
  // Far past any budget, and safe to add to.
  static constexpr Bytes kLargestRequest = Bytes{1} << 62;

  Limits(Monitor& monitor, const PagerOptions& options, Tiers& tiers, Chunks& chunks,
         const DemandQueue& demands)
      : monitor_(monitor), options_(options), tiers_(tiers), chunks_(chunks), demands_(demands) {}

  // Reads the first limits, and chooses the chunk size by them. Throws DriverError.
  void start();
  // These three may release the lock, to ask the driver what is free.
  CUresult refresh();
  void refresh_if_older_than(Duration age);
  void keep_current();
  // Posts this pager's need, and keeps to what the other GPUs' needs leave it.
  void share_host_tier();
  // The driver would not make this frame, although the budget had room for it.
  void note_refusal(const Frame& frame);
  // Memory that the driver holds for the program counts against the device budget.
  void count_driver_memory(std::int64_t change, Charge charge);
  // How much more of that leaves the pager room to work in.
  Bytes room_for_driver() const;
  // The part of the GPU that data which is kept in place must leave for paging.
  Bytes reserve_beside_kept() const;
  // For the next moment, keeps to a device limit that was set by hand.
  void hold_device_limit();

  Bytes chunk_size() const { return chunk_size_; }
  Bytes device_limit() const { return tiers_.device_account.limit(); }
  // Otherwise the GPU has less to give.
  bool is_at_device_budget() const { return is_at_device_budget_; }
  Bytes capacity(Tier tier) const;
  Bytes movable_capacity(Tier tier) const;
  // What the operands of one call may add up to.
  Bytes operand_capacity() const;
  // Whether `size` more would be more than GPU and host memory hold.
  bool would_exceed_memory(Bytes size) const;
  Overflow overflow() const;
  // Two spare frames let any two chunks trade places.
  Bytes host_spare() const { return options_.moves ? 2 * chunk_size_ : 0; }
  // The disk space that must be set aside for so much data here, and what other GPUs have.
  Bytes spill_needed(Bytes data, Bytes HostNeed::* of_others) const;
  // What a program that asks is told, of the device budget or of all the tiers.
  MemoryInfo memory_info(MemGetInfo scope);

 private:
  FramePool& host_pool() const { return chunks_.residence.pool(Tier::kHost); }
  void read_host_ceiling();
  Bytes overflow_of(Bytes data) const;
  HostNeed host_need();
  GpuShare::Load load() const;

  Monitor& monitor_;
  const PagerOptions& options_;
  Tiers& tiers_;
  Chunks& chunks_;
  const DemandQueue& demands_;

  Bytes chunk_size_ = 0;
  Bytes charged_in_full_ = 0, charged_up_to_half_ = 0;
  Bytes of_graphs_ = 0;  // What the driver keeps for graphs' allocation nodes.
  Instant device_limit_read_{};
  bool is_at_device_budget_ = false;
  std::uint64_t calls_posted_ = 0;
  Instant last_active_{};
};

}  // namespace oversub
