// Allocating and freeing.
#include "gpu/pager/pager.h"

namespace oversub {
namespace {

// Our kernel's keys and code.
constexpr Bytes kOwnBuffers = kGranule;

}  // namespace

// The disk space that must be set aside for so much data here, and what other GPUs have.
Bytes Pager::spill_needed(Bytes data, Bytes HostNeed::* of_others) const {
  const Bytes off_gpus = excess(data, capacity(Tier::kDevice)) + seat_.others(of_others);
  const Bytes overflow = excess(off_gpus, capacity(Tier::kHost));
  return overflow > 0 ? overflow + 2 * chunk_size_ * std::max(seat_.pagers(), 1) : 0;
}

// Promises `size` bytes in some tier, so that running out is an error here and not in a kernel.
void Pager::reserve_room(Lock& lock, Bytes size) {
  const Bytes largest = std::max(room_for_operands(), movable_capacity(Tier::kDevice));
  if (!options_.allow_oversized && size > largest) {
    throw cannot_allocate(size, Lack::kMemory,
                          "one array must fit in GPU and host memory together");
  }
  const auto fits = [&] {
    if (allocated_ + size <= capacity(Tier::kDevice)) return true;
    // Posted before it is checked, so that two GPUs cannot be promised the same room.
    allocated_ += size;
    share_host_tier();
    const Bytes needed = spill_needed(allocated_, &HostNeed::promised);
    allocated_ -= size;
    return needed <= spill_.used() + spill_.room();
  };
  if (!fits()) await_reaping(lock, nullptr);
  if (!fits()) {
    share_host_tier();
    throw cannot_allocate(size, Lack::kSpill);
  }
  const bool overflows = live_bytes() + size > capacity(Tier::kDevice);
  if (overflows &&
      Ledger::instance().host.charged() + residence_.pool(Tier::kHost).available() < host_spare() &&
      !gpu_share_.is_owed_memory()) {
    throw cannot_allocate(size, Lack::kHost, "no host memory is left to page through");
  }
  allocated_ += size;
  // What lies in a pool counts against the budgets, so that a refusal makes the pool release it,
  // but it is never written, and takes no disk.
  if (overflows) share_host_tier();
  const Bytes needed = overflows ? spill_needed(live_bytes(), &HostNeed::live) : 0;
  if (needed <= spill_.reserved()) return;
  lock.unlock();
  try {
    spill_.reserve(needed);
  } catch (const std::system_error& error) {
    lock.lock();
    allocated_ -= size;
    throw cannot_allocate(size, Lack::kDisk, error.what());
  }
  lock.lock();
}

// Maps a frame of `tier` for each chunk that has none, as far as the budget and the driver allow.
void Pager::back(Lock& lock, Allocation& allocation, Tier tier, std::vector<FramePtr>& frames) {
  std::vector<std::size_t> claimed;
  for (std::size_t index = 0; index < frames.size(); ++index) {
    if (!frames[index] && (frames[index] = residence_.claim(tier, allocation.chunks[index].size))) {
      claimed.push_back(index);
    }
  }
  lock.unlock();
  for (const std::size_t index : claimed) {
    FramePtr& frame = frames[index];
    try {
      gpu_.map(allocation.chunks[index].address, frame->size(), frame->handle());
    } catch (const DriverError&) {
      frame.reset();
    }
  }
  lock.lock();
}

CUdeviceptr Pager::allocate(Bytes size) {
  gpu_.require_host_tier();
  Lock lock(mutex_);
  if (since(device_limit_read_) > 100ms) refresh_device_limit(lock);
  const Bytes rounded = round_up(std::min(size, kLargestRequest), kGranule);
  reserve_room(lock, rounded);
  const std::shared_ptr<Allocation> allocation = table_.make(size, chunk_size_);
  if (!allocation) {
    allocated_ -= rounded;
    throw cannot_allocate(size, Lack::kAddresses, "no GPU addresses are left");
  }

  // A chunk that gets no frame here waits for its first use.
  std::vector<FramePtr> frames(allocation->chunks.size());
  if (demands_.empty()) back(lock, *allocation, Tier::kDevice, frames);
  if (!options_.moves) back(lock, *allocation, Tier::kHost, frames);

  bool complete = true;
  for (std::size_t index = 0; index < frames.size(); ++index) {
    Chunk& chunk = allocation->chunks[index];
    complete &= frames[index] != nullptr;
    forecaster_.introduce(chunk.history, chunk.size);
    residence_.enter(chunk, std::move(frames[index]));
  }
  if (!complete && !options_.moves) {
    freed_.push_back(allocation);
    reap(lock);
    throw cannot_allocate(size, Lack::kMemory);
  }
  allocation->ticket = ++tickets_;
  table_.publish(allocation);
  largest_allocation_ = std::max<Bytes>(largest_allocation_, rounded);
  update_pressure();
  return allocation->base;
}

bool Pager::free(CUdeviceptr address, std::optional<Fence> after) {
  Lock lock(mutex_);
  Allocation* found = table_.find(address);
  if (!found || found->base != address) return false;
  if (stopping_) return true;

  const std::shared_ptr<Allocation> allocation = table_.withdraw(*found);
  // Like the driver's, a plain free outwaits all earlier work, whatever that seemed to name.
  FenceSet users;
  after ? users.add(*after) : users.add(fences_.everything_issued());
  for (Chunk& chunk : allocation->chunks) {
    chunk.fences.add(users);
    change_keeps(chunk, 0);
  }
  freed_.push_back(allocation);
  changed_.notify_all();
  if (!after) {
    await_work(lock, users);
    await_reaping(lock, allocation.get());
  }
  if (!freed_.empty()) request_plan();
  return true;
}

// Programs rely on a free as a synchronisation. Like the driver's, it waits for as long as the work
// takes, unless that fails.
void Pager::await_work(Lock& lock, const FenceSet& work) {
  for (const Instant start = Clock::now(); !work.passed() && !stopping_;) {
    poll_fences(lock);
    if (work.passed() || fences_.failure() != CUDA_SUCCESS) break;
    changed_.wait_for(lock, std::clamp<Duration>(since(start) / 16, 10us, 1ms));
  }
}

// If the work takes too long, the scheduler finishes the job later.
void Pager::await_reaping(Lock& lock, const Allocation* only) {
  const auto pending = [&] {
    if (!only) return !freed_.empty() || reaping_ > 0;
    return !only->reaped;
  };
  for (const Instant start = Clock::now(); pending() && !stopping_;) {
    poll_fences(lock);
    reap(lock);
    if (!pending() || fences_.failure() != CUDA_SUCCESS || since(start) > patience()) break;
    changed_.wait_for(lock, std::clamp<Duration>(since(start) / 16, 10us, 1ms));
  }
}

// Returns the memory of freed allocations that nothing uses any more.
void Pager::reap(Lock& lock) {
  const auto unused = std::ranges::partition(freed_, [&](const auto& allocation) {
    return std::ranges::any_of(allocation->chunks, [&](const Chunk& chunk) {
      return !chunk.idle() || is_being_read(chunk);
    });
  });
  if (unused.empty()) return;
  const std::vector<std::shared_ptr<Allocation>> batch(unused.begin(), unused.end());
  freed_.erase(unused.begin(), unused.end());
  ++reaping_;

  std::vector<const Chunk*> stuck;
  lock.unlock();
  for (const auto& allocation : batch) {
    for (const Chunk& chunk : allocation->chunks) {
      if (chunk.mapped && gpu_.access().unmap(chunk.address, chunk.size) != CUDA_SUCCESS) {
        stuck.push_back(&chunk);
      }
    }
  }
  lock.lock();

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
      residence_.leave(chunk);
    }
    table_.recycle(*allocation);
    log_.forget({allocation->base, allocation->size});
    set_pooled(*allocation, false);
    allocated_ -= allocation->size;
  }
  // While data overflows, the frames are about to be needed, and host ones are slow to make.
  const bool overflowing = live_bytes() > capacity(Tier::kDevice);
  if (!overflowing || !options_.moves) shed_frames(lock, true);
  share_host_tier();
  const Bytes needed = spill_needed(live_bytes(), &HostNeed::live);
  lock.unlock();
  shared_frames.clear();
  spill_.trim(needed);
  lock.lock();

  for (const auto& allocation : batch) {
    allocation->reaped = std::ranges::none_of(allocation->chunks, &Chunk::mapped);
  }
  --reaping_;
  update_pressure();
  if (pressured_) request_plan();
  changed_.notify_all();
}

std::optional<Extent> Pager::requested_extent(CUdeviceptr address) {
  Lock lock(mutex_);
  const Allocation* allocation = table_.find(address);
  if (!allocation || address >= allocation->base + allocation->size) return std::nullopt;
  return Extent{allocation->base, allocation->requested};
}

void Pager::count_driver_memory(std::int64_t change) {
  Lock lock(mutex_);
  driver_memory_ += change;
  // It cannot move, so it must not leave the pager without room to work in.
  const Bytes counted =
      options_.ipc == Ipc::kDriver ? driver_memory_ : std::min(driver_memory_, device_limit() / 2);
  device_account_.set_observed(kOwnBuffers + round_up(counted, kGranule));
  if (scheduler_.joinable() && residence_.pool(Tier::kDevice).shortfall() > 0) request_plan();
}

MemoryInfo Pager::memory_info(MemGetInfo scope) {
  Lock lock(mutex_);
  if (since(device_limit_read_) > 100ms) refresh_device_limit(lock);
  if (scope == MemGetInfo::kBudget) {
    return {excess(capacity(Tier::kDevice), allocated_), device_limit()};
  }
  share_host_tier();
  const Bytes in_flight = 2 * chunk_size_ * seat_.pagers();
  const Bytes below = capacity(Tier::kHost) + excess(spill_.used() + spill_.room(), in_flight);
  const Bytes left_to_us =
      capacity(Tier::kDevice) + excess(below, seat_.others(&HostNeed::promised));
  return {excess(left_to_us, allocated_), device_limit() + below};
}

bool Pager::give_way(Bytes size) {
  Lock lock(mutex_);
  const Bytes before = device_account_.used();
  if (!options_.moves || size > device_account_.charged()) return false;
  device_account_.set_limit(excess(before, size + kGranule));
  await_background(lock, [&] {
    device_limit_read_ = Clock::now();
    gpu_share_.keep_limit_for(100ms);
    return device_account_.overdraft() == 0;
  });
  return device_account_.used() < before;
}

}  // namespace oversub
