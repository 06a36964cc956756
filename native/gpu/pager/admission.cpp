#include "gpu/pager/admission.h"

#include <cmath>

namespace oversub {
namespace {

// How long a call holds out for the best victims, and how long others pause for a starved one.
constexpr Duration kChoosy = 20ms;
constexpr Duration kCourtesy = 50ms;
// A move that has failed is tried again within this time.
constexpr Duration kRetryTime = 1s;
// Enough that data which is in use just as often is very unlikely to look unused.
constexpr int kLeastSparseUses = 16;

}  // namespace

// An operand that is used sparsely is read over the bus until that has cost about what paging it in
// would, and even then it displaces only data that nothing has named in all that time.
bool Admission::is_worth_paging(Allocation& allocation, const Operand& operand) {
  Allocation::SparseUse& sparse_use = allocation.sparse_use;
  if (sparse_use.uses++ == 0) sparse_use.first_call = chunks_.calls;
  sparse_use.touched += operand.touched;
  if (sparse_use.touched < operand.extent.size / (sparse_use.uses < kLeastSparseUses ? 2 : 8))
    return false;
  const std::uint64_t first_call = std::exchange(sparse_use, {}).first_call;

  Bytes missing = 0;
  for (const Chunk& chunk : chunks_.of(operand.extent)) {
    if (chunk.heading != Tier::kDevice) missing += chunk.size;
  }
  if (missing == 0) return false;
  Bytes unused = residence_.available(Tier::kDevice);
  chunks_.table.for_each_chunk([&](const Chunk& chunk) {
    if (chunk.home == Tier::kDevice && chunk.keeps == 0 && chunk.named_by < first_call)
      unused += chunk.size;
  });
  return unused >= std::min(missing, limits_.capacity(Tier::kDevice) / 2);
}

void Admission::collect(std::span<const Operand> operands, Lease& lease) {
  const std::uint64_t call = ++chunks_.calls;
  const bool maps_host = tiers_.gpu.maps_host();
  lease.wants.clear();
  lease.streams.clear();
  lease.bytes = 0;
  lease.leaves_on_host = lease.builds_table = false;
  for (const Operand& operand : operands) {
    Allocation* allocation = chunks_.table.find(operand.extent.address);
    if (!allocation) continue;
    lease.builds_table |= operand.is_sparse() && search_.builds_tables(lease.kernel);
    const bool sparse = maps_host && operand.is_sparse() &&
                        (!lease.builds_table || lease.is_cheap_for_users) &&
                        !is_worth_paging(*allocation, operand);
    const bool dense = !sparse && !(maps_host && operand.use == Operand::Use::kInPlace);
    const Bytes touched = sparse ? operand.touched : operand.extent.size;
    if (!dense) forecaster_.pass(touched);
    for (Chunk& chunk : allocation->overlapping(operand.extent.address, operand.extent.size)) {
      if (std::exchange(chunk.named_by, call) == call) continue;
      chunk.note_use();
      lease.bytes += chunk.size;
      lease.leaves_on_host |= sparse && chunk.heading != Tier::kDevice;
      if (!dense) forecaster_.touch(chunk.history, operand.extent.size / touched);
      const bool streamed = maps_host && operand.use == Operand::Use::kStreamed;
      // Whatever kernel makes an array writes it about once.
      const bool fills = maps_host && dense && Forecaster::is_unfilled(chunk.history);
      if (dense) forecaster_.note_kind(chunk.history, streamed);
      if (streamed || fills) lease.streams.push_back(lease.wants.size());
      const bool on_device = dense && options_.moves && chunk.keeps == 0;
      const bool optional = operand.use == Operand::Use::kListed;
      lease.wants.push_back({&chunk, on_device, optional, on_device ? Tier::kDevice : Tier::kHost});
    }
  }
}

// Paging in data that is gone through once saves nothing, and costs a remap and an eviction. So it
// stays on the host, unless the GPU has room for it or holds data that is far colder.
void Admission::let_streams_pass(Lease& lease) {
  std::optional<Bytes> room;
  for (const std::size_t index : lease.streams) {
    Want& want = lease.wants[index];
    const Chunk& chunk = *want.chunk;
    const auto horizon = forecaster_.stream_horizon(chunk.history);
    if (!horizon || chunk.heading == Tier::kDevice) continue;
    if (!room) {
      room = residence_.available(Tier::kDevice);
      chunks_.table.for_each_chunk([&](const Chunk& other) {
        const bool movable = other.heading == Tier::kDevice && other.keeps == 0;
        if (movable && forecaster_.forecast(other.history).distance > *horizon) *room += other.size;
      });
    }
    if (*room >= chunk.size) {
      *room -= chunk.size;
    } else {
      want = {want.chunk, false, false, Tier::kHost, true};
    }
  }
}

bool Admission::observe(const Lease& lease) {
  return forecaster_.observe(lease.kernel, [&](auto visit) {
    for (const Want& want : lease.wants) {
      if (want.on_device) visit(want.chunk->history, want.chunk->size);
    }
  });
}

bool Admission::acquire(std::span<const Operand> operands, Lease& lease) {
  const auto nobody_starves = [&] { return demands_.empty() || !demands_.front()->starved; };
  if (!nobody_starves()) monitor_.changed.wait_for(kCourtesy, nobody_starves);
  search_.examine_suspects(lease);
  if (lease.is_out_of_date()) return false;
  collect(operands, lease);
  const bool time_moved = observe(lease);
  let_streams_pass(lease);
  Demand demand{lease.wants, lease.stream};
  if (!demand.met() || (options_.torture && options_.moves && !operands.empty())) {
    await(demand);
  }
  if (lease.is_out_of_date()) {
    lease.wants.clear();
    return false;
  }
  pin(lease, time_moved);
  return true;
}

void Admission::acquire_in_place(std::span<const Operand> operands, Lease& lease) {
  collect(operands, lease);
  pin(lease, observe(lease));
}

void Admission::pin(Lease& lease, bool time_moved) {
  if (options_.moves && !lease.places.empty()) search_.open(lease);
  std::erase_if(lease.wants, [](const Want& want) { return want.goal == Tier::kNone; });
  for (const Want& want : lease.wants) ++want.chunk->pins;
  // With the inbound lane full, the move that ends first will plan.
  if (time_moved && engine_.is_pressured() && residence_.is_open(Lane::kInbound))
    engine_.request_plan();
}

void Admission::release(Lease& lease, std::optional<Fence> fence) {
  if (lease.open) search_.close(lease, fence);
  for (const Want& want : lease.wants) {
    --want.chunk->pins;
    if (fence) want.chunk->fences.add(*fence);
  }
  lease.wants.clear();
  if (lease.leaves_on_host) engine_.update_pressure();  // Its kernel may now be a suspect.
  if (!demands_.empty()) engine_.request_plan();
}

std::vector<Want> Admission::map(Extent extent, Bytes device_reserve) {
  Lease lease;
  const Operand operand{extent};
  collect({&operand, 1}, lease);
  Demand demand{.wants = lease.wants, .device_reserve = device_reserve};
  await(demand);
  return std::move(lease.wants);
}

void Admission::await(Demand& demand) {
  // Another thread may free an operand meanwhile.
  std::vector<std::shared_ptr<Allocation>> owners;
  for (const Want& want : demand.wants) {
    if (owners.empty() || owners.back().get() != want.chunk->owner) {
      owners.push_back(want.chunk->owner->shared_from_this());
    }
  }
  // If not all of them fit on the GPU, small operands are the likelier to be read many times.
  std::ranges::stable_sort(demand.wants, {},
                           [](const Want& want) { return want.chunk->owner->size; });

  const Instant start = Clock::now();
  const Bytes traced_bytes = observers().is_tracing() ? demand.required_bytes() : 0;
  StallCauses causes;
  demands_.push(demand);
  const auto leave_queue = [&] {
    if (observers().is_tracing())
      observers().stalled(tiers_.gpu.device(), traced_bytes, start, causes);
    demands_.remove(demand);
    engine_.request_plan();
    monitor_.changed.notify_all();
  };
  try {
    wait_until_met(demand, causes);
  } catch (...) {
    demand.wants.clear();
    leave_queue();
    throw;
  }
  leave_queue();
}

// The slowest thing that stands between the call and its operands.
Duration StallCauses::* Admission::cause_of_stall(const Demand& demand) const {
  const auto is_busy = [&](Lane lane) { return residence_.moves_in(lane) > 0; };
  const auto any_missing = [&](auto matches) {
    return std::ranges::any_of(
        demand.wants, [&](const Want& want) { return !want.met() && matches(*want.chunk); });
  };
  if (tiers_.gpu.is_pinning()) return &StallCauses::remapping;
  if (any_missing([](const Chunk& chunk) { return chunk.home == Tier::kSpill; }))
    return &StallCauses::disk;
  if (any_missing([](const Chunk& chunk) { return chunk.home == Tier::kHost; }) &&
      is_busy(Lane::kInbound)) {
    return &StallCauses::loading;
  }
  if (is_busy(Lane::kOutbound)) return &StallCauses::write_back;
  if (is_busy(Lane::kDiskWrite)) return &StallCauses::disk;
  return residence_.moves_under_way() > 0 ? &StallCauses::remapping : &StallCauses::kernels;
}

void Admission::wait_until_met(Demand& demand, StallCauses& causes) {
  // Only work that was issued before this call counts as progress, because that much is finite.
  const FenceSet earlier_work = tiers_.fences.everything_issued();
  std::uint64_t progress = 0;
  Instant last_progress = Clock::now();
  Instant last_turn = last_progress;
  bool planned = false;

  while (true) {
    const bool served = demands_.front() == &demand;
    if (served && !std::exchange(planned, true)) engine_.plan_now();
    const std::uint64_t now_done = residence_.moves_done() + earlier_work.progress();
    if (std::exchange(progress, now_done) != now_done) last_progress = last_turn = Clock::now();
    const Duration waited = since(last_progress);
    const bool moving = residence_.moves_under_way() > 0;

    demand.forget_freed();
    const bool flushing = options_.torture && (!served || moving || engine_.left_to_expel() > 0) &&
                          waited < (moving ? options_.patience() : kChoosy);
    if (demand.met() && !flushing) return;

    if (monitor_.stopping) throw PagingError("the process is exiting", CUDA_ERROR_DEINITIALIZED);
    if (const CUresult failure = tiers_.fences.failure(); failure != CUDA_SUCCESS) {
      throw PagingError(DriverError("earlier GPU work", failure).what() + std::string("."),
                        failure);
    }
    // With nothing running and nothing moving, only the limits can still change.
    const bool at_rest = served && !moving && !tiers_.fences.outstanding() &&
                         waited > options_.patience() / 8 && !tiers_.host_share.is_owed_memory() &&
                         !tiers_.gpu_share.is_owed_memory();
    if (const auto timeout = demand.timeout(waited, at_rest, options_)) {
      throw explain(demand, *timeout, last_progress);
    }

    const auto before = std::tuple(demand.impatient, demand.starved, demand.over_the_bus);
    demand.impatient = waited > kChoosy;
    demand.starved = demand.impatient && !moving && !at_rest && earlier_work.passed();
    if (!demand.over_the_bus && waited > options_.patience()) {
      stuck_work_ = earlier_work;
      stuck_at_ = earlier_work.progress();
    }
    // Work on another stream that has not moved since we last gave up on it is not waited for
    // again.
    const bool still_stuck = demand.impatient && !stuck_work_.passed() &&
                             stuck_work_.progress() == stuck_at_ && demand.stream &&
                             demand.stream->drained();
    demand.over_the_bus |= at_rest || still_stuck || waited > options_.patience();
    if (before != std::tuple(demand.impatient, demand.starved, demand.over_the_bus))
      engine_.request_plan();
    // What holds this call up may itself be waiting for one that is queued behind it.
    if (served && demands_.size() > 1 && since(last_turn) > options_.patience()) {
      demands_.rotate();
      last_turn = Clock::now();
      planned = false;
      monitor_.changed.notify_all();
    }
    Duration& blamed = causes.*cause_of_stall(demand);
    const Instant asleep = Clock::now();
    monitor_.changed.wait_for(kChoosy / 2);
    blamed += since(asleep);
  }
}

PagingError Admission::explain(const Demand& demand, Timeout timeout, Instant last_progress) const {
  const Bytes size = demand.required_bytes();
  if (timeout == Timeout::kOversized) {
    PagingError error =
        explainer_.cannot_run(size, "they must fit in " + explainer_.operand_memory());
    error.oversized = size;
    return error;
  }
  if (const std::string fault = engine_.fault_since(last_progress - kRetryTime);
      demand.fits && !fault.empty()) {
    return {"cannot page in the data of a GPU operation: " + fault + ".", CUDA_ERROR_UNKNOWN};
  }
  if (timeout == Timeout::kImmovable) {
    const std::string& error = residence_.last_error();
    return explainer_.cannot_run(size, error.empty() ? "nothing can be moved" : error);
  }
  return explainer_.cannot_run(
      size, "earlier GPU work holds the memory, and has made no progress for " +
                std::to_string(std::lround(seconds(since(last_progress)))) +
                " s. It may be waiting for this very operation (see OVERSUB_STALL_TIMEOUT)");
}

}  // namespace oversub
