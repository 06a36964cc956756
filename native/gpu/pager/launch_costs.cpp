#include "gpu/pager/launch_costs.h"

#include <bit>

namespace oversub {
namespace {

// Loading less takes about a millisecond, beside which a pair of events is too coarse.
constexpr Bytes kSmallestTimed = 64 * kMiB;
constexpr std::size_t kMostKinds = 4096;
constexpr Bytes kLargestTable = 2 * kMiB;
constexpr int kLaunchesUntilUse = 4;

bool is_judged(const Operand& operand) {
  return operand.use == Operand::Use::kDense || operand.use == Operand::Use::kListed;
}

}  // namespace

LaunchCosts::Kind* LaunchCosts::kind_of(std::uint64_t key) {
  if (kinds_.size() >= kMostKinds && !kinds_.contains(key)) return nullptr;
  return &kinds_[key];
}

void LaunchCosts::judge(Launch& launch, std::span<Operand> operands, std::uint64_t threads,
                        Lease& lease) {
  launch.kind = nullptr;
  Bytes largest = 0;
  for (const Operand& operand : operands) {
    if (is_judged(operand)) largest = std::max(largest, operand.extent.size);
  }
  if (largest < kSmallestTimed) return;
  const auto is_among_largest = [&](const Operand& operand) {
    return is_judged(operand) && 2 * operand.extent.size > largest &&
           table_.covers(operand.extent.address);
  };
  Bytes others = 0;
  bool is_resident = true;
  launch.largest.clear();
  for (const Operand& operand : operands) {
    if (!is_among_largest(operand)) {
      others += operand.extent.size;
    } else if (std::ranges::count(launch.largest, operand.extent) == 0) {
      launch.largest.push_back(operand.extent);
      is_resident &= table_.is_resident(operand.extent.address);
    }
  }
  if (launch.largest.empty()) return;
  const std::uint64_t sizes =
      std::bit_width(threads) << 16 | std::bit_width(largest) << 8 | std::bit_width(others) / 2;

  std::unique_lock lock(mutex_);
  Kind* kind = kind_of(reinterpret_cast<std::uint64_t>(lease.kernel) ^ sizes << 40);
  if (!kind) return;
  read(*kind);
  const bool is_due = kind->bus.count(), can_time = kind->timing.state == Timing::kIdle;
  const BusCost bus = kind->bus;
  const bool builds_table = kind->builds_table;
  lock.unlock();

  launch.is_trial = can_time && bus.wants_trial() && !is_resident &&
                    2 * locate_(launch.largest).on_host >= largest;
  // Only a launch over the bus can tell whether that is still cheap.
  const bool can_tell = !is_resident || !bus.is_cheap();
  if (can_time && ((is_due && can_tell) || launch.is_trial)) launch.kind = kind;
  if (!launch.is_trial && !bus.cost()) return;
  const bool is_cheap = launch.is_trial || bus.is_cheap();
  lease.is_cheap_for_users = is_cheap && builds_table;
  for (Operand& operand : operands) {
    if (!is_among_largest(operand)) continue;
    const auto touched =
        static_cast<Bytes>(launch.is_trial ? 0 : *bus.cost() * operand.extent.size);
    // A builder stays sparse by itself, which is how the pager knows it.
    if (is_cheap || !builds_table) operand.touched = is_cheap ? std::max(touched, kKiB) : 0;
  }
}

void LaunchCosts::start(Launch& launch, const Lease& lease, CUstream stream) {
  if (!launch.kind) return;
  Kind& kind = *launch.kind;
  Timing& timing = kind.timing;
  {
    const std::lock_guard lock(mutex_);
    // Its times so far left out the users of its table.
    if (lease.builds_table && !std::exchange(kind.builds_table, true)) kind.bus = {};
    if (timing.state != Timing::kIdle) return;
    timing.state = Timing::kRecording;
  }
  timing.placement = locate_(launch.largest);
  timing.size = 0;
  for (const Extent& extent : launch.largest) timing.size += extent.size;
  timing.is_trial = launch.is_trial;
  timing.started = Clock::now();
  timing.is_void = !record(timing.start, stream);
  launch.is_running = true;
}

void LaunchCosts::finish(Launch& launch, const Lease& lease, CUstream stream, bool ran) {
  if (ran && builder_.load(std::memory_order_relaxed)) follow_builder(lease, stream);
  if (!std::exchange(launch.is_running, false)) return;
  Kind& kind = *launch.kind;
  Timing& timing = kind.timing;
  timing.is_void |= !ran || !record(timing.stop, stream);
  timing.stopped = Clock::now();

  const std::lock_guard lock(mutex_);
  timing.state = Timing::kStopped;
  if (!kind.builds_table || std::exchange(timing.is_void, true) || builder_) return;
  timing.state = Timing::kAwaitingUsers;
  timing.kernel = lease.kernel;
  timing.stream = lease.stream;
  timing.launches_to_wait = kLaunchesUntilUse;
  timing.tables.clear();
  for (const Place& place : lease.places) {
    if (place.block.size <= kLargestTable) timing.tables.push_back(place.block);
  }
  builder_ = &kind;
}

// A builder's timing is void until a user of its table has been seen, and ends after the last.
void LaunchCosts::follow_builder(const Lease& lease, CUstream stream) {
  std::unique_lock lock(mutex_);
  if (!builder_ || builder_.load()->timing.state != Timing::kAwaitingUsers) return;
  Timing& timing = builder_.load()->timing;
  const auto is_table = [&](const Place& place) {
    return std::ranges::any_of(timing.tables,
                               [&](Extent each) { return each.contains(place.address); });
  };
  const bool builds = lease.kernel == timing.kernel;
  if (!builds && lease.stream == timing.stream && std::ranges::any_of(lease.places, is_table)) {
    timing.state = Timing::kRecording;
    lock.unlock();
    timing.is_void = !record(timing.stop, stream);
    timing.stopped = Clock::now();
    lock.lock();
    timing.state = Timing::kAwaitingUsers;
    timing.launches_to_wait = kLaunchesUntilUse;
  } else if (--timing.launches_to_wait == 0 || (builds && !timing.is_void)) {
    timing.state = Timing::kStopped;
    builder_ = nullptr;
  }
}

bool LaunchCosts::record(Event& event, CUstream stream) {
  const OwnCalls own;
  if (CUevent made; !event && driver().cuEventCreate(&made, 0) == CUDA_SUCCESS) event.reset(made);
  return event && driver().cuEventRecord(event.get(), stream) == CUDA_SUCCESS;
}

void LaunchCosts::read(Kind& kind) {
  Timing& timing = kind.timing;
  if (timing.state != Timing::kStopped) return;
  float milliseconds = 0;
  if (!timing.is_void) {
    const OwnCalls own;
    const CUresult status =
        driver().cuEventElapsedTime(&milliseconds, timing.start.get(), timing.stop.get());
    if (status == CUDA_ERROR_NOT_READY) return;
    timing.is_void = status != CUDA_SUCCESS;
  }
  timing.state = Timing::kIdle;

  const auto [on_host, speed] = timing.placement;
  const double loading = (on_host > 0 ? on_host : timing.size) / speed;
  // An idle GPU waits between the events for as long as the CPU takes.
  const double waiting = seconds(timing.stopped - timing.started);
  const double cost = std::max(milliseconds / 1e3 - waiting, 0.0) / loading;
  if (timing.is_void || waiting > loading / 4 || (on_host > 0 && on_host < timing.size / 8)) {
    kind.bus.note_void(timing.is_trial);
  } else if (on_host > 0) {
    kind.bus.note_over_the_bus(cost, timing.is_trial);
  } else {
    kind.bus.note_on_device(cost);
  }
}

}  // namespace oversub
