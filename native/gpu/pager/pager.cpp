#include "gpu/pager/pager.h"

#include <limits>

#include "base/notice.h"
#include "gpu/pager/audit.h"
#include "gpu/pager/threads.h"

namespace oversub {

Pager::Pager(const PagerOptions& options) : options_(options) {
  // A program without adapters would report the refusal of its allocation as a full GPU.
  if (const std::string problem = gpu().host_tier_problem(); !problem.empty()) alert(problem);
  monitor_.catch_up = [this] { bookkeeper_.catch_up(); };
  locked(limits_)->start();
  scheduler_ = start_thread("oversub-pager", gpu().context(), [this] { schedule(); });
}

void Pager::configure(const PagerOptions& options) {
  const std::lock_guard lock(monitor_);
  const bool moves = options_.moves;
  options_ = options;
  options_.moves = moves;  // Static memory has no fences to move by.
  limits_.refresh();
  engine_.await_background([&] {
    return tiers_.device_account.overdraft() == 0 && Ledger::instance().host.overdraft() == 0;
  });
}

bool Pager::stop() {
  const std::lock_guard lock(monitor_);
  if (std::exchange(monitor_.stopping, true)) return false;
  engine_.update_pressure();
  tiers_.host_share.leave();
  if (!engine_.stop()) return false;
  monitor_.unlocked([&] { scheduler_.join(); });
  return true;
}

void Pager::schedule() {
  const std::lock_guard lock(monitor_);
  const auto is_watching = [&] { return engine_.is_pressured() || !allocator_.freed().empty(); };
  while (!monitor_.stopping) {
    limits_.keep_current();
    engine_.update_pressure();
    if (engine_.is_pressured()) explainer_.watch_for_thrashing(demands_.stalled());
    if (is_watching()) engine_.poll_fences(!demands_.empty() || !allocator_.freed().empty());
    allocator_.trim_cache_if_idle();
    allocator_.reap();
    engine_.shed_frames(false);
    engine_.plan_if_due();
    engine_.pause(is_watching());
  }
}

CUdeviceptr Pager::allocate(Bytes size, const Timeline* stream) {
  gpu().require_host_tier();
  return locked(allocator_)->allocate(size, stream);
}

void Pager::count_driver_memory(std::int64_t change, Charge charge) {
  const std::lock_guard lock(monitor_);
  limits_.count_driver_memory(change, charge);
  if (chunks_.residence.pool(Tier::kDevice).shortfall() > 0) engine_.request_plan();
}

bool Pager::reserve_for_driver(Bytes size) {
  const std::lock_guard lock(monitor_);
  limits_.refresh_if_older_than(100ms);
  if (size > limits_.room_for_driver()) return false;
  FramePool& frames = chunks_.residence.pool(Tier::kDevice);
  frames.set_slack(frames.slack() + size);
  if (frames.shortfall() > 0) {
    allocator_.trim_cache();
    engine_.await_background([&] { return frames.shortfall() == 0; });
  }
  frames.set_slack(frames.slack() - size);
  limits_.count_driver_memory(size, Charge::kInFull);
  return true;
}

bool Pager::acquire(std::span<const Operand> operands, Lease& lease) {
  lease.is_in_backlog = chunks_.backlog.add(operands, lease);
  if (!lease.is_in_backlog) return locked(admission_)->acquire(operands, lease);
  // Data that stays is named over and over, and needs fewer events than data that streams.
  for (const Operand& operand : operands) lease.bytes += operand.extent.size / 8;
  return true;
}

bool Pager::acquire_if_all_resident(Lease& lease) {
  if (!fast_path_.is_open()) return false;
  lease.is_fast = fast_path_.enter();
  if (lease.is_fast) {
    ++chunks_.calls;
  } else {
    leave_fast_path();
  }
  return lease.is_fast;
}

void Pager::leave_fast_path() {
  if (fast_path_.leave()) locked(engine_)->request_plan();
}

LaunchCosts::Placement Pager::placement_of(std::span<const Extent> extents) {
  const auto lock = monitor_.lock_eagerly();
  return {chunks_.footprint(extents, Tier::kHost), chunks_.residence.inbound().bytes_per_second()};
}

void Pager::release(Lease& lease, Timeline* stream) {
  const Bytes mark_every =
      engine_.is_pressured() ? limits_.chunk_size() : std::numeric_limits<Bytes>::max();
  const auto fence =
      stream ? std::optional(fences().issue(*stream, lease.bytes, mark_every)) : std::nullopt;
  lease.bytes = 0;
  if (std::exchange(lease.is_fast, false)) return leave_fast_path();
  if (std::exchange(lease.is_in_backlog, false)) {
    if (!chunks_.backlog.add(Backlog::Left{&lease, fence})) locked(bookkeeper_)->catch_up();
  } else if (lease.open || !lease.wants.empty()) {
    locked(admission_)->release(lease, fence);
  }
}

std::uint64_t Pager::block_reused(Extent block) {
  const std::uint64_t ticket = ++Blocks::tickets;
  if (!chunks_.backlog.add(Backlog::Reused{block, ticket})) locked(blocks_)->reused(block, ticket);
  return ticket;
}

void Pager::block_freed(Extent block, std::optional<std::uint64_t> ticket) {
  if (!chunks_.backlog.add(Backlog::Freed{block, ticket})) locked(blocks_)->freed(block, ticket);
}

void Pager::append_addresses(std::vector<std::uint64_t>& words) {
  const std::lock_guard lock(monitor_);
  chunks_.table.for_each_allocation([&](const Allocation& each) {
    if (!each.pooled) words.push_back(each.base);
  });
}

PagerStats Pager::stats() {
  const std::lock_guard lock(monitor_);
  return {.device_used = tiers_.device_account.used(),
          .device_peak = tiers_.device_account.peak_used(),
          .device_limit = device_limit(),
          .allocated = chunks_.allocated,
          .moved = chunks_.residence.traffic(),
          .spilled = engine_.has_spilled(),
          .stalled_seconds = seconds(demands_.stalled())};
}

Pager::Frames Pager::frames() {
  const std::lock_guard lock(monitor_);
  const Bytes homes = chunks_.residence.bytes_in(Tier::kDevice);
  return {.homes_on_device = homes,
          .cached_on_device = chunks_.footprint(allocator_.cache().extents(), Tier::kDevice),
          .spare_on_device = excess(tiers_.device_account.charged(), homes),
          .spare_on_host = chunks_.residence.pool(Tier::kHost).cached()};
}

std::string Pager::audit() {
  const std::lock_guard lock(monitor_);
  return oversub::audit(tiers_, chunks_, search_, allocator_);
}

}  // namespace oversub
