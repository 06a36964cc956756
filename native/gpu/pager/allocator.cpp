#include "gpu/pager/allocator.h"

namespace oversub {
namespace {

constexpr Duration kCachedWhileIdleFor = 2s;

}  // namespace

Allocator::~Allocator() {
  chunks_.table.for_each_allocation(
      [&](Allocation& each) { freed_.push_back(each.shared_from_this()); });
  for (const auto& allocation : freed_) {
    for (Chunk& chunk : allocation->chunks) {
      if (chunk.mapped) driver().cuMemUnmap(chunk.address, chunk.size);
      chunks_.residence.leave(chunk);
    }
  }
}

void Allocator::reserve_room(Bytes size) {
  const Bytes largest =
      std::max(limits_.operand_capacity(), limits_.movable_capacity(Tier::kDevice));
  if (!options_.allow_oversized && size > largest) {
    throw explainer_.cannot_allocate(size, Lack::kMemory,
                                     "one array must fit in " + explainer_.operand_memory());
  }
  const auto fits = [&] {
    if (chunks_.allocated + size <= limits_.capacity(Tier::kDevice)) return true;
    // Posted before it is checked, so that two GPUs cannot be promised the same room.
    chunks_.allocated += size;
    limits_.share_host_tier();
    const Bytes needed = limits_.spill_needed(chunks_.allocated, &HostNeed::promised);
    chunks_.allocated -= size;
    return needed <= tiers_.spill.used() + tiers_.spill.room();
  };
  if (!fits()) trim_cache(), await_reaping(nullptr);
  if (!fits()) {
    limits_.share_host_tier();
    throw explainer_.cannot_allocate(size, Lack::kSpill);
  }
  const bool overflows = chunks_.live() + size > limits_.capacity(Tier::kDevice);
  if (overflows &&
      Ledger::instance().host.charged() + chunks_.residence.pool(Tier::kHost).available() <
          limits_.host_spare() &&
      !tiers_.gpu_share.is_owed_memory()) {
    throw explainer_.cannot_allocate(size, Lack::kHost, "no host memory is left to page through");
  }
  chunks_.allocated += size;
  // What lies in a pool counts against the budgets, so that a refusal makes the pool release it,
  // but it is never written, and takes no disk.
  if (overflows) limits_.share_host_tier();
  const Bytes needed = overflows ? limits_.spill_needed(chunks_.live(), &HostNeed::live) : 0;
  if (needed <= tiers_.spill.reserved()) return;
  try {
    monitor_.unlocked([&] { tiers_.spill.reserve(needed); });
  } catch (const std::system_error& error) {
    chunks_.allocated -= size;
    throw explainer_.cannot_allocate(size, Lack::kDisk, error.what());
  }
}

// Maps a frame of `tier` for each chunk that has none, as far as the budget and the driver allow.
void Allocator::back(Allocation& allocation, Tier tier, std::vector<FramePtr>& frames) {
  std::vector<std::size_t> claimed;
  for (std::size_t index = 0; index < frames.size(); ++index) {
    if (!frames[index] &&
        (frames[index] = chunks_.residence.claim(tier, allocation.chunks[index].size))) {
      claimed.push_back(index);
    }
  }
  monitor_.unlocked([&] {
    for (const std::size_t index : claimed) {
      FramePtr& frame = frames[index];
      try {
        tiers_.gpu.map(allocation.chunks[index].address, frame->size(), frame->handle());
      } catch (const DriverError&) {
        frame.reset();
      }
    }
  });
}

CUdeviceptr Allocator::reuse(Bytes size, const Timeline& stream) {
  Allocation* allocation =
      cache_.take(round_up(std::min(size, Limits::kLargestRequest), kGranule), stream);
  if (!allocation) return 0;
  allocation->requested = size;
  blocks_.reused({allocation->base, allocation->size}, ++Blocks::tickets);
  return allocation->base;
}

// A graph's copy keeps its chunks in place, for whichever array gets them next.
bool Allocator::is_worth_caching(const Allocation& allocation) const {
  const bool is_kept = std::ranges::any_of(allocation.chunks, &Chunk::keeps);
  const bool much_is_kept =
      chunks_.kept_on_device + chunks_.kept_on_host > limits_.device_limit() / 8;
  return options_.moves && allocation.is_ordered && !allocation.held && !(is_kept && much_is_kept);
}

// The cache holds no more than is in use, and nothing that would keep live data from fitting.
void Allocator::trim_cache_for(Bytes size) {
  const Bytes live = chunks_.live() + size, capacity = limits_.capacity(Tier::kDevice);
  const Bytes too_much = live <= capacity ? excess(chunks_.allocated + size, capacity) : 0;
  trim_cache_to(std::min(live, excess(cache_.size(), too_much)));
  if (too_much > 0) reap();
}

void Allocator::trim_cache_to(Bytes size) {
  if (cache_.size() <= size) return;
  while (cache_.size() > size) {
    const auto [allocation, freed_at] = cache_.take_oldest();
    withdraw(*allocation, freed_at);
  }
  engine_.request_plan();
}

void Allocator::trim_cache_if_idle() {
  const std::uint64_t calls = chunks_.calls + Blocks::tickets;
  if (std::exchange(calls_seen_, calls) != calls) last_active_ = Clock::now();
  if (since(last_active_) > kCachedWhileIdleFor) trim_cache();
}

CUdeviceptr Allocator::allocate(Bytes size, const Timeline* stream) {
  if (const CUdeviceptr cached = stream ? reuse(size, *stream) : 0) return cached;
  limits_.refresh_if_older_than(100ms);
  const Bytes rounded = round_up(std::min(size, Limits::kLargestRequest), kGranule);
  if (cache_.size() > 0) trim_cache_for(rounded);
  reserve_room(rounded);
  const std::shared_ptr<Allocation> allocation = chunks_.table.make(size, limits_.chunk_size());
  if (!allocation) {
    chunks_.allocated -= rounded;
    throw explainer_.cannot_allocate(size, Lack::kAddresses, "no GPU addresses are left");
  }

  // A chunk that gets no frame here waits for its first use.
  std::vector<FramePtr> frames(allocation->chunks.size());
  if (demands_.empty()) back(*allocation, Tier::kDevice, frames);
  if (!options_.moves && tiers_.gpu.maps_host()) back(*allocation, Tier::kHost, frames);

  bool complete = true;
  for (std::size_t index = 0; index < frames.size(); ++index) {
    Chunk& chunk = allocation->chunks[index];
    complete &= frames[index] != nullptr;
    chunks_.forecaster.introduce(chunk.history, chunk.size);
    chunks_.residence.enter(chunk, std::move(frames[index]));
  }
  if (!complete && !options_.moves) {
    freed_.push_back(allocation);
    reap();
    throw explainer_.cannot_allocate(size, Lack::kMemory);
  }
  allocation->is_ordered = stream != nullptr;
  allocation->ticket = ++Blocks::tickets;
  chunks_.table.publish(allocation);
  chunks_.add_size(allocation->size);
  engine_.update_pressure();
  return allocation->base;
}

bool Allocator::free(CUdeviceptr address, std::optional<Fence> after) {
  Allocation* found = chunks_.table.find(address);
  if (!found || found->base != address || cache_.contains(*found)) return false;
  if (monitor_.stopping) return true;

  if (after && is_worth_caching(*found)) {
    found->in_graph = false;  // No graph may use it now, whatever its nodes say.
    cache_.put({found, *after});
    blocks_.freed({address, found->requested}, std::nullopt);
    return true;
  }
  const std::shared_ptr<Allocation> allocation = found->shared_from_this();
  const FenceSet users = withdraw(*allocation, after);
  if (!after) {
    await_work(users);
    await_reaping(allocation.get());
  }
  if (!freed_.empty()) engine_.request_plan();
  return true;
}

// Gives the work that it must outlast.
FenceSet Allocator::withdraw(Allocation& found, std::optional<Fence> after) {
  const std::shared_ptr<Allocation> allocation = chunks_.table.withdraw(found);
  chunks_.remove_size(allocation->size);
  // Like the driver's, a plain free outwaits all earlier work, whatever that seemed to name.
  FenceSet users;
  after ? users.add(*after) : users.add(tiers_.fences.everything_issued());
  for (Chunk& chunk : allocation->chunks) {
    chunk.fences.add(users);
    chunks_.set_keeps(chunk, 0);
  }
  freed_.push_back(allocation);
  monitor_.changed.notify_all();
  return users;
}

// Programs rely on a free as a synchronisation. Like the driver's, it waits for as long as the work
// takes, unless that fails.
void Allocator::await_work(const FenceSet& work) {
  for (const Instant start = Clock::now(); !work.passed() && !monitor_.stopping;) {
    engine_.poll_fences();
    if (work.passed() || tiers_.fences.failure() != CUDA_SUCCESS) break;
    monitor_.changed.wait_for(std::clamp<Duration>(since(start) / 16, 10us, 1ms));
  }
}

// If the work takes too long, the scheduler finishes the job later.
void Allocator::await_reaping(const Allocation* only) {
  const auto pending = [&] {
    if (!only) return !freed_.empty() || reaping_ > 0;
    return !only->reaped;
  };
  for (const Instant start = Clock::now(); pending() && !monitor_.stopping;) {
    engine_.poll_fences();
    reap();
    if (!pending() || tiers_.fences.failure() != CUDA_SUCCESS || since(start) > options_.patience())
      break;
    monitor_.changed.wait_for(std::clamp<Duration>(since(start) / 16, 10us, 1ms));
  }
}

// Returns the memory of freed allocations that nothing uses any more.
void Allocator::reap() {
  const auto unused = std::ranges::partition(freed_, [&](const auto& allocation) {
    return std::ranges::any_of(allocation->chunks, [&](const Chunk& chunk) {
      return !chunk.idle() || search_.is_being_read(chunk);
    });
  });
  if (unused.empty()) return;
  const std::vector<std::shared_ptr<Allocation>> batch(unused.begin(), unused.end());
  freed_.erase(unused.begin(), unused.end());
  ++reaping_;

  std::vector<const Chunk*> stuck;
  monitor_.unlocked([&] {
    for (const auto& allocation : batch) {
      for (const Chunk& chunk : allocation->chunks) {
        if (chunk.mapped && tiers_.gpu.access().unmap(chunk.address, chunk.size) != CUDA_SUCCESS) {
          stuck.push_back(&chunk);
        }
      }
    }
  });

  // Another process may still have these mapped, so they must never hold other data.
  std::vector<FramePtr> shared_frames;
  for (const auto& allocation : batch) {
    for (Chunk& chunk : allocation->chunks) {
      chunk.mapped = std::ranges::count(stuck, &chunk) > 0;
    }
    // A frame that is still mapped must not be handed out again. Try once more later.
    if (std::ranges::any_of(allocation->chunks, &Chunk::mapped)) {
      freed_.push_back(allocation);
      continue;
    }
    for (Chunk& chunk : allocation->chunks) {
      if (allocation->shared) shared_frames.push_back(std::move(chunk.device));
      chunks_.residence.leave(chunk);
    }
    chunks_.table.recycle(*allocation);
    search_.forget({allocation->base, allocation->size});
    blocks_.set_pooled(*allocation, false);
    chunks_.allocated -= allocation->size;
  }
  // While data overflows, the frames are about to be needed, and host ones are slow to make.
  const bool overflowing = chunks_.live() > limits_.capacity(Tier::kDevice);
  if (!overflowing || !options_.moves) engine_.shed_frames(true);
  limits_.share_host_tier();
  const Bytes needed = limits_.spill_needed(chunks_.live(), &HostNeed::live);
  monitor_.unlocked([&] {
    shared_frames.clear();
    tiers_.spill.trim(needed);
  });

  for (const auto& allocation : batch) {
    allocation->reaped = std::ranges::none_of(allocation->chunks, &Chunk::mapped);
  }
  --reaping_;
  engine_.update_pressure();
  if (engine_.is_pressured()) engine_.request_plan();
  monitor_.changed.notify_all();
}

}  // namespace oversub
