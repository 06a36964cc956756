// What a pager shares: the host tier with other GPUs' pagers, and arrays with other processes.
#include "gpu/pager/pager.h"

namespace oversub {
namespace {

// A GPU that has had no call for this long gives up its host memory to those that have.
constexpr Duration kIdleAfter = 1s;

}  // namespace

// The part of so much data that needs room in the host tier or the file, and can go to either.
Bytes Pager::overflow_of(Bytes data) const {
  return excess(data, capacity(Tier::kDevice) + kept_on_host_);
}

HostNeed Pager::host_need() {
  HostNeed need{.promised = overflow_of(allocated_),
                .live = overflow_of(live_bytes()),
                .fixed = kept_on_host_ + host_spare()};
  need.least = need.fixed + excess(need.live, residence_.bytes_in(Tier::kSpill) + spill_.room());
  // Chunks that are on their way, or fetched early, have room on both sides.
  const Bytes in_passing = need.live > 0 ? host_spare() + capacity(Tier::kDevice) / 8 : 0;
  need.wanted = std::max(need.fixed + need.live + in_passing,
                         residence_.bytes_in(Tier::kHost) + host_spare());
  need.useful = need.live > 0 ? live_bytes() + host_spare() : 0;
  need.held = residence_.pool(Tier::kHost).held();
  if (!demands_.empty()) {
    need.waiting_since = stalled_since_;
    need.urgent = need.fixed;
    for (const Want& want : demands_.front()->wants) {
      const Chunk& chunk = *want.chunk;
      const bool on_host = want.goal == Tier::kHost && chunk.heading != Tier::kDevice;
      if (on_host && chunk.keeps == 0) need.urgent += chunk.size;
    }
  }
  if (const std::uint64_t calls = calls_; std::exchange(calls_posted_, calls) != calls) {
    last_active_ = Clock::now();
  }
  need.active = !demands_.empty() || since(last_active_) < kIdleAfter;
  return need;
}

GpuShare::Load Pager::load() const {
  const Bytes unmovable = options_.moves ? kept_on_device_ : device_account_.charged();
  return {allocated_, unmovable, calls_, !demands_.empty()};
}

void Pager::share_host_tier() {
  FramePool& host = residence_.pool(Tier::kHost);
  const Bytes allowance = seat_.post(host_need(), host.capacity_of_account());
  const bool shared = seat_.pagers() > 1;
  // Static memory cannot be given back, so whoever allocates first has it.
  host.set_share(shared && options_.moves ? allowance : FramePool::kUnlimited,
                 seat_.others(&HostNeed::fixed));
  if (!shared) return;
  // Our chunks' old copies must not keep another GPU's data out of the file.
  Chunk theirs;
  theirs.size = 2 * chunk_size_;
  residence_.find_spill_room(theirs, table_);
}

bool Pager::is_held(CUdeviceptr address) {
  Lock lock(mutex_);
  const Allocation* allocation = table_.find(address);
  return allocation && allocation->held;
}

void Pager::hold(CUdeviceptr address) {
  const auto whole = table_.extent_of(address);
  if (!whole || is_held(address)) return;
  keep(*whole);
  Lock lock(mutex_);
  if (Allocation* allocation = table_.find(address)) allocation->held = true;
}

std::vector<SharedFrame> Pager::share(Extent whole) {
  keep(whole);
  Lock lock(mutex_);
  const std::span<Chunk> chunks = chunks_of(whole);
  if (std::ranges::any_of(chunks, [](const Chunk& chunk) { return chunk.home != Tier::kDevice; })) {
    const Bytes budget = device_limit();
    lock.unlock();
    unkeep(whole);
    lock.lock();
    const Bytes room = excess(movable_capacity(Tier::kDevice), reserve_beside_keeps());
    throw PagingError("what is sent stays on the GPU until it is freed, and these " +
                          format_bytes(whole.size) + " would take what is held there past 3/4 " +
                          "of the device budget of " + format_bytes(budget) + ". Up to " +
                          format_at_most(round_down(room, kGranule)) +
                          " would fit. Raise --device-budget, or send a copy in host memory",
                      CUDA_ERROR_OUT_OF_MEMORY);
  }
  std::vector<SharedFrame> frames;
  for (Chunk& chunk : chunks) {
    chunk.owner->held = chunk.owner->shared = true;
    frames.push_back({chunk.device->handle(), chunk.size});
  }
  return frames;
}

}  // namespace oversub
