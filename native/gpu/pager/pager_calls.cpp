// Getting a call's operands into place, and letting go of them.
#include <cmath>
#include <unordered_set>

#include "base/observers.h"
#include "gpu/pager/pager.h"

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
bool Pager::is_worth_paging(Allocation& allocation, const Operand& operand) {
  Allocation::Rent& rent = allocation.rent;
  if (rent.uses++ == 0) rent.first_call = calls_;
  rent.touched += operand.touched;
  if (rent.uses < kLeastSparseUses || rent.touched < operand.extent.size / 8) return false;
  const std::uint64_t first_call = std::exchange(rent, {}).first_call;

  Bytes missing = 0;
  for (const Chunk& chunk : chunks_of(operand.extent)) {
    if (chunk.heading != Tier::kDevice) missing += chunk.size;
  }
  if (missing == 0) return false;
  Bytes unused = residence_.available(Tier::kDevice);
  table_.for_each_chunk([&](const Chunk& chunk) {
    if (chunk.home == Tier::kDevice && chunk.keeps == 0 && chunk.named_by < first_call)
      unused += chunk.size;
  });
  return unused >= std::min(missing, capacity(Tier::kDevice) / 2);
}

void Pager::collect(std::span<const Operand> operands, Lease& lease) {
  const std::uint64_t call = ++calls_;
  lease.wants.clear();
  lease.streams.clear();
  lease.bytes = 0;
  lease.leaves_on_host = false;
  const auto builds_tables = [&] {
    const auto known = builders_.find(lease.kernel);
    return known != builders_.end() && known->second;
  };
  for (const Operand& operand : operands) {
    Allocation* allocation = table_.find(operand.extent.address);
    if (!allocation) continue;
    const bool sparse = operand.use == Operand::Use::kSparse && !builds_tables() &&
                        !is_worth_paging(*allocation, operand);
    const bool dense = !sparse;
    if (sparse) forecaster_.pass(operand.touched);
    for (Chunk& chunk : allocation->overlapping(operand.extent.address, operand.extent.size)) {
      if (std::exchange(chunk.named_by, call) == call) continue;
      chunk.note_use();
      lease.bytes += chunk.size;
      lease.leaves_on_host |= sparse && chunk.heading != Tier::kDevice;
      if (sparse) forecaster_.touch(chunk.history);
      const bool streamed = operand.use == Operand::Use::kStreamed;
      // Whatever kernel makes an array writes it about once.
      const bool fills = dense && Forecaster::is_unfilled(chunk.history);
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
void Pager::let_streams_pass(Lease& lease) {
  std::optional<Bytes> room;
  for (const std::size_t index : lease.streams) {
    Want& want = lease.wants[index];
    const Chunk& chunk = *want.chunk;
    const auto horizon = forecaster_.stream_horizon(chunk.history);
    if (!horizon || chunk.heading == Tier::kDevice) continue;
    if (!room) {
      room = residence_.available(Tier::kDevice);
      table_.for_each_chunk([&](const Chunk& other) {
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

void Pager::update_calm() {
  if (calm_ && (pressured_ || options_.torture)) {
    calm_ = false;
    table_.for_each_chunk([&](Chunk& chunk) {
      if (!chunk.reachable()) return;
      ++chunk.pins;
      pinned_for_calm_calls_.push_back(&chunk);
    });
  }
  if (!pinned_for_calm_calls_.empty() && calm_calls_ == 0) {
    const FenceSet work = fences_.everything_issued();
    for (Chunk* chunk : std::exchange(pinned_for_calm_calls_, {})) {
      --chunk->pins;
      chunk->fences.add(work);
      chunk->awaits_scan = Chunk::kLaterScan;
    }
    log_everything(work);
  }
  if (calm_ || pressured_ || options_.torture || !pinned_for_calm_calls_.empty() ||
      residence_.moves_under_way() > 0) {
    return;
  }
  bool all_mapped = true;
  table_.for_each_chunk([&](const Chunk& chunk) { all_mapped &= chunk.mapped; });
  calm_ = all_mapped;
}

bool Pager::acquire_if_calm(Lease& lease) {
  if (!calm_) return false;
  ++calm_calls_;
  lease.calm = calm_;
  if (lease.calm) {
    ++calls_;
  } else {
    leave_calm_call();
  }
  return lease.calm;
}

void Pager::leave_calm_call() {
  if (--calm_calls_ > 0 || calm_) return;
  Lock lock(mutex_);
  request_plan();
}

bool Pager::acquire(std::span<const Operand> operands, Lease& lease) {
  Lock lock = lock_eagerly();
  const auto nobody_starves = [&] { return demands_.empty() || !demands_.front()->starved; };
  if (!nobody_starves()) changed_.wait_for(lock, kCourtesy, nobody_starves);
  const auto is_out_of_date = [&] {
    return lease.tables_version && *lease.tables_version != BuiltTables::instance().version();
  };
  if (!suspects_.empty()) examine_suspects(lock, lease);
  if (is_out_of_date()) return false;
  collect(operands, lease);
  const bool time_moved = forecaster_.observe([&](auto visit) {
    for (const Want& want : lease.wants) {
      if (want.on_device) visit(want.chunk->history, want.chunk->size);
    }
  });

  let_streams_pass(lease);
  Demand demand{lease.wants, lease.stream};
  if (!demand.met() || (options_.torture && options_.moves && !operands.empty())) {
    await(lock, demand);
  }
  if (is_out_of_date()) {
    lease.wants.clear();
    return false;
  }
  lease.open = options_.moves && !lease.places.empty();
  if (lease.open) open_leases_.push_back(&lease);
  std::erase_if(lease.wants, [](const Want& want) { return want.goal == Tier::kNone; });
  for (const Want& want : lease.wants) ++want.chunk->pins;
  // With the inbound lane full, the move that ends first will plan.
  if (time_moved && pressured_ && residence_.is_open(Lane::kInbound)) request_plan();
  return true;
}

void Pager::release(Lease& lease, Timeline* stream) {
  const Bytes mark_every = pressured_ ? chunk_size_ : std::numeric_limits<Bytes>::max();
  const auto fence =
      stream ? std::optional(fences_.issue(*stream, lease.bytes, mark_every)) : std::nullopt;
  lease.bytes = 0;
  if (std::exchange(lease.calm, false)) return leave_calm_call();
  if (!lease.open && lease.wants.empty()) return;
  Lock lock = lock_eagerly();
  if (std::exchange(lease.open, false)) {
    std::erase(open_leases_, &lease);
    if (fence) log_writes(lease, *fence);
  }
  for (const Want& want : lease.wants) {
    --want.chunk->pins;
    if (fence) want.chunk->fences.add(*fence);
  }
  lease.wants.clear();
  if (!demands_.empty()) request_plan();
}

void Pager::await(Lock& lock, Demand& demand) {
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
  if (demands_.empty()) stalled_since_ = start;
  demands_.push_back(&demand);
  const auto leave_queue = [&] {
    if (observers().is_tracing()) observers().stalled(gpu_.device(), traced_bytes, start);
    std::erase(demands_, &demand);
    if (demands_.empty()) stalled_ += since(stalled_since_);
    request_plan();
    changed_.notify_all();
  };
  try {
    wait_until_met(lock, demand);
  } catch (...) {
    demand.wants.clear();
    leave_queue();
    throw;
  }
  leave_queue();
}

void Pager::wait_until_met(Lock& lock, Demand& demand) {
  // Only work that was issued before this call counts as progress, because that much is finite.
  const FenceSet earlier_work = fences_.everything_issued();
  std::uint64_t progress = 0;
  Instant last_progress = Clock::now();
  Instant last_turn = last_progress;
  bool planned = false;

  while (true) {
    const bool served = demands_.front() == &demand;
    if (served && !std::exchange(planned, true)) {
      if (options_.torture) next_plan_ = {};
      plan();
      wake_workers(lock, 0);
      request_plan();  // The scheduler watches the fences.
    }
    const std::uint64_t now_done = residence_.moves_done() + earlier_work.progress();
    if (std::exchange(progress, now_done) != now_done) last_progress = last_turn = Clock::now();
    const Duration waited = since(last_progress);
    const bool moving = residence_.moves_under_way() > 0;

    demand.forget_freed();
    const bool flushing = options_.torture && (!served || moving || planner_.left_to_expel() > 0) &&
                          waited < (moving ? patience() : kChoosy);
    if (demand.met() && !flushing) return;

    const auto fail = [&](const std::string& problem) {
      if (demand.fits && fault_time_ > last_progress - kRetryTime) {
        return PagingError("cannot page in the data of a GPU operation: " + fault_ + ".",
                           CUDA_ERROR_UNKNOWN);
      }
      return no_room("cannot make room for the " + format_bytes(demand.required_bytes()) +
                         " that one GPU operation uses: " + problem,
                     cure_for_operation());
    };
    if (stopping_) throw PagingError("the process is exiting", CUDA_ERROR_DEINITIALIZED);
    if (const CUresult failure = fences_.failure(); failure != CUDA_SUCCESS) {
      throw PagingError(DriverError("earlier GPU work", failure).what() + std::string("."),
                        failure);
    }
    // With nothing running and nothing moving, only the limits can still change.
    const bool at_rest = served && !moving && !fences_.outstanding() && waited > patience() / 8 &&
                         !seat_.is_owed_memory() && !gpu_share_.is_owed_memory();
    if (!demand.fits && waited > patience() / 8) {
      PagingError error = fail("they must all be in memory at once");
      error.oversized = demand.required_bytes();
      throw error;
    }
    if (at_rest && demand.over_the_bus && waited > patience() / 4) {
      throw fail(residence_.last_error().empty() ? "nothing can be moved"
                                                 : residence_.last_error());
    }
    if (waited > options_.stall_timeout) {
      throw fail("earlier GPU work holds the memory, and has made no progress for " +
                 std::to_string(std::lround(seconds(waited))) +
                 " s. It may be waiting for this very operation (see OVERSUB_STALL_TIMEOUT)");
    }

    const auto before = std::pair(demand.impatient, demand.over_the_bus);
    demand.impatient = waited > kChoosy;
    demand.starved = demand.impatient && !moving && !at_rest && earlier_work.passed();
    if (!demand.over_the_bus && waited > patience()) {
      stuck_work_ = earlier_work;
      stuck_at_ = earlier_work.progress();
    }
    // Work on another stream that has not moved since we last gave up on it is not waited for
    // again.
    const bool still_stuck = demand.impatient && !stuck_work_.passed() &&
                             stuck_work_.progress() == stuck_at_ && demand.stream &&
                             demand.stream->drained();
    demand.over_the_bus |= at_rest || still_stuck || waited > patience();
    if (before != std::pair(demand.impatient, demand.over_the_bus)) request_plan();
    // What holds this call up may itself be waiting for one that is queued behind it.
    if (served && demands_.size() > 1 && since(last_turn) > patience()) {
      demands_.pop_front();
      demands_.push_back(&demand);
      last_turn = Clock::now();
      planned = false;
      changed_.notify_all();
    }
    changed_.wait_for(lock, kChoosy / 2);
  }
}

bool Pager::is_on_device(Extent extent) {
  Lock lock(mutex_);
  return std::ranges::all_of(chunks_of(extent), [](const Chunk& chunk) {
    return chunk.home == Tier::kDevice && chunk.reachable();
  });
}

Bytes Pager::footprint(std::span<const Extent> extents, std::optional<Tier> only) {
  Lock lock(mutex_);
  std::unordered_set<const Chunk*> seen;
  Bytes total = 0;
  for (const Extent& extent : extents) {
    for (const Chunk& chunk : chunks_of(extent)) {
      if (only.value_or(chunk.home) == chunk.home && seen.insert(&chunk).second)
        total += chunk.size;
    }
  }
  return total;
}

}  // namespace oversub
