#pragma once

#include "gpu/pager/allocator.h"
#include "gpu/pager/bookkeeper.h"
#include "gpu/pager/hints.h"
#include "gpu/pager/launch_costs.h"
#include "gpu/pager/memset_kernel.h"

namespace oversub {

struct PagerStats {
  Bytes device_used = 0;
  Bytes device_peak = 0;
  Bytes device_limit = 0;
  Bytes allocated = 0;
  Traffic moved;
  bool spilled = false;
  double stalled_seconds = 0;
};

// Paged memory on one GPU: the lock in front of its parts, which say what each call does.
// Thread-safe. It waits only with its lock released, and never for ever. Callers on the program's
// threads hold an OwnCalls, except around `acquire` and `release`.
class Pager {
  // A part, with the lock held to the end of the expression.
  template <class Part>
  struct Locked {
    Part* operator->() const { return &part; }
    Part& part;
    std::lock_guard<Monitor> lock;
  };
  template <class Part>
  Locked<Part> locked(Part& part) {
    return {part, monitor_.lock_eagerly()};
  }

 public:
  // For the current context. Throws std::exception if it cannot have paged memory. It may be
  // destroyed only after `stop` has returned true.
  explicit Pager(const PagerOptions& options);

  void configure(const PagerOptions& options);
  // Ends our threads. False if a move would not finish.
  bool stop();

  CUdeviceptr allocate(Bytes size, const Timeline* stream = nullptr);
  bool free(CUdeviceptr address, std::optional<Fence> after = std::nullopt) {
    return locked(allocator_)->free(address, after);
  }
  bool is_ordered(CUdeviceptr address) { return locked(allocator_)->is_ordered(address); }
  void trim_cache() { locked(allocator_)->trim_cache(); }
  void count_driver_memory(std::int64_t change, Charge charge);
  // Has data make way for it and counts it in full, unless the device budget cannot spare that
  // much.
  bool reserve_for_driver(Bytes size);
  Bytes room_for_driver() { return locked(limits_)->room_for_driver(); }
  bool is_at_device_budget() { return locked(limits_)->is_at_device_budget(); }
  bool give_way(Bytes size) { return locked(engine_)->give_way(size); }

  bool acquire(std::span<const Operand> operands, Lease& lease);
  // While everything is on the GPU, a call need not say what it uses. Takes no lock.
  bool acquire_if_all_resident(Lease& lease);
  // For either. `stream` is null if the call failed.
  void release(Lease& lease, Timeline* stream);

  void keep(Extent extent) { locked(hints_)->keep(extent); }
  void unkeep(Extent extent) { locked(hints_)->unkeep(extent); }
  void prefetch(Extent extent) { locked(hints_)->prefetch(extent); }
  void evict(Extent extent) { locked(hints_)->evict(extent); }
  void hold(CUdeviceptr address) { locked(hints_)->hold(address); }
  bool is_held(CUdeviceptr address) { return locked(hints_)->is_held(address); }
  std::vector<SharedFrame> share(Extent whole) { return locked(hints_)->share(whole); }

  std::uint64_t block_reused(Extent block);
  void block_freed(Extent block, std::optional<std::uint64_t> ticket);
  // The table's mark alone may be from before the block was handed out again.
  bool is_pooled(CUdeviceptr address) {
    return table().is_pooled(address) && locked(chunks_)->table.is_pooled(address);
  }
  bool handed_out_after(CUdeviceptr address, std::uint64_t ticket) {
    return locked(blocks_)->handed_out_after(address, ticket);
  }
  void count_blocks(CUdeviceptr segment) { locked(blocks_)->count(segment); }
  void revive(CUdeviceptr address) { locked(blocks_)->revive(address); }
  void note_graph_use(CUdeviceptr address) { locked(blocks_)->note_graph_use(address); }

  std::optional<Extent> requested_extent(CUdeviceptr address) {
    return locked(chunks_)->requested_extent(address);
  }
  // Where each allocation that is in use begins.
  void append_addresses(std::vector<std::uint64_t>& words);
  bool is_on_device(Extent extent) { return locked(chunks_)->is_on_device(extent); }
  Bytes footprint(std::span<const Extent> extents, std::optional<Tier> only = std::nullopt) {
    return locked(chunks_)->footprint(extents, only);
  }
  MemoryInfo memory_info(MemGetInfo scope) { return locked(limits_)->memory_info(scope); }
  Bytes operand_capacity() { return locked(limits_)->operand_capacity(); }
  bool would_exceed_memory(Bytes size) { return locked(limits_)->would_exceed_memory(size); }
  Bytes take_largest_allocation() { return locked(chunks_)->take_largest_allocation(); }
  PagerStats stats();
  struct Frames {
    Bytes homes_on_device, cached_on_device, spare_on_device, spare_on_host;
  };
  Frames frames();
  std::string audit();

  // These take no lock, which the watchdog and a forked child must not.
  const Gpu& gpu() const { return tiers_.gpu; }
  const Table& table() const { return chunks_.table; }  // Only its lock-free calls.
  const MemsetKernel& memset_kernel() const { return memset_kernel_; }
  Fences& fences() { return tiers_.fences; }
  LaunchCosts& launch_costs() { return launch_costs_; }
  void wake() { engine_.wake(); }
  void close_in_child() { tiers_.spill.close_in_child(); }
  Bytes device_limit() const { return limits_.device_limit(); }
  Bytes largest_allocation() const { return chunks_.largest_allocation; }
  Overflow overflow() const { return engine_.overflow(); }
  // The operand capacity, and the bytes that no pool has cached, as of the same moment.
  Bytes recent_capacity() const { return engine_.recent_capacity(); }
  Bytes recent_live() const { return engine_.recent_live(); }
  // Whether some live chunk has ever been unmapped, so that a missed pointer could have faulted.
  bool has_left_unmapped() const { return engine_.has_left_unmapped(); }

 private:
  void schedule();
  void leave_fast_path();
  LaunchCosts::Placement placement_of(std::span<const Extent> extents);

  // Each part is given those that it uses, all of which come before it.
  Monitor monitor_;
  PagerOptions options_;
  Tiers tiers_{options_.moves ? options_.spill_dir : "", [this] { wake(); }};
  Chunks chunks_{tiers_};
  DemandQueue demands_;
  Limits limits_{monitor_, options_, tiers_, chunks_, demands_};
  Explainer explainer_{options_, tiers_, chunks_, limits_};
  TableSearch search_{monitor_, tiers_, chunks_, [this] { engine_.poll_fences(); }};
  FastPath fast_path_{tiers_.fences, chunks_, search_};
  MoveEngine engine_{monitor_, options_, tiers_, chunks_, demands_, limits_, search_, fast_path_};
  Admission admission_{monitor_, options_,   tiers_,  chunks_, demands_,
                       limits_,  explainer_, search_, engine_};
  Hints hints_{options_, tiers_.fences, chunks_, limits_, engine_, admission_};
  Blocks blocks_{monitor_, tiers_.fences, chunks_, fast_path_, engine_};
  Allocator allocator_{monitor_, options_,   tiers_,  chunks_, demands_,
                       limits_,  explainer_, search_, engine_, blocks_};
  Bookkeeper bookkeeper_{chunks_.backlog, engine_, admission_, blocks_};
  LaunchCosts launch_costs_{chunks_.table, std::bind_front(&Pager::placement_of, this)};
  MemsetKernel memset_kernel_;
  std::thread scheduler_;
};

}  // namespace oversub
