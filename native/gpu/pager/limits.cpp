#include "gpu/pager/limits.h"

#include <bit>

namespace oversub {
namespace {

// Our kernel's keys and code.
constexpr Bytes kOwnBuffers = kGranule;
// A GPU that has had no call for this long gives up its host memory to those that have.
constexpr Duration kIdleAfter = 1s;

// Chunks in flight are lost to the budget, so they are a small share of it, but large enough that
// remapping costs little beside the copy.
Bytes default_chunk_size(Bytes device_capacity, Bytes host_capacity) {
  const Bytes of_device = std::max(device_capacity / 32, std::min(device_capacity / 24, 32 * kMiB));
  const Bytes share = std::min(of_device, host_capacity / 32);
  return std::clamp(std::bit_floor(share), kGranule, 64 * kMiB);
}

}  // namespace

void Limits::start() {
  count_driver_memory(0, Charge::kInFull);
  check(refresh(), "cuMemGetInfo");
  FramePool& host = host_pool();
  chunk_size_ = options_.chunk_size.value_or(
      default_chunk_size(device_limit(), host.capacity() / tiers_.host_share.pagers()));
  // They are charged now, and allocated on use.
  for (Bytes spare = 0; spare < host_spare(); spare += chunk_size_)
    host.put(host.grow(chunk_size_));
  share_host_tier();
}

CUresult Limits::refresh() {
  device_limit_read_ = Clock::now();
  host_pool().set_slack(Ledger::instance().host_slack);
  std::size_t unused = 0, total = 0;
  cuuint64_t of_graphs = 0;
  const Bytes held_before = tiers_.device_account.used();
  const CUresult status = monitor_.unlocked([&] {
    const OwnCalls own;  // The hook may tell the program something else.
    const InContext current(tiers_.gpu.context());
    driver().cuDeviceGetGraphMemAttribute(tiers_.gpu.device(),
                                          CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &of_graphs);
    return driver().cuMemGetInfo(&unused, &total);
  });
  read_host_ceiling();
  if (status != CUDA_SUCCESS) return status;

  std::optional<Bytes> budget = GpuShare::agreed_budget(total);
  if ((!budget || options_.beside_managed) && options_.device_budget)
    budget = options_.device_budget->of(total);
  std::optional<Bytes> headroom;
  if (budget) headroom = 0;
  if (options_.device_headroom) headroom = options_.device_headroom->of(total);
  const Bytes held = std::min(held_before, tiers_.device_account.used());
  const GpuShare::Card card{total, held + unused, headroom, budget.value_or(total)};
  is_at_device_budget_ = tiers_.gpu_share.divide(card, load()) && budget;
  count_driver_memory(of_graphs - std::exchange(of_graphs_, of_graphs), Charge::kUpToHalf);
  chunks_.forecaster.set_capacity(std::max(device_limit(), kGranule));
  return status;
}

void Limits::refresh_if_older_than(Duration age) {
  if (since(device_limit_read_) > age) refresh();
}

void Limits::keep_current() {
  if (tiers_.gpu_share.is_out_of_date(load()) || since(device_limit_read_) > 500ms) refresh();
  host_pool().set_slack(Ledger::instance().host_slack);
  share_host_tier();
}

void Limits::read_host_ceiling() {
  host_pool().set_ceiling(tiers_.host_share.ceiling(tiers_.gpu.host_locations()));
}

void Limits::note_refusal(const Frame& frame) {
  if (frame.tier() == Tier::kDevice) {
    // Someone else took GPU memory since the limit was read.
    tiers_.device_account.set_limit(excess(tiers_.device_account.used(), frame.size()));
    device_limit_read_ = Clock::now();
  } else {
    tiers_.host_share.note_refusal(frame.size());
    read_host_ceiling();
    share_host_tier();
  }
}

void Limits::count_driver_memory(std::int64_t change, Charge charge) {
  (charge == Charge::kInFull ? charged_in_full_ : charged_up_to_half_) += change;
  const Bytes counted = charged_in_full_ +
                        std::min(charged_up_to_half_, excess(device_limit(), charged_in_full_) / 2);
  tiers_.device_account.set_observed(kOwnBuffers + round_up(counted, kGranule));
}

Bytes Limits::room_for_driver() const {
  if (!options_.moves) return excess(capacity(Tier::kDevice), tiers_.device_account.charged());
  const Bytes to_work_in = std::max(device_limit() / 8, 4 * chunk_size_);
  return excess(movable_capacity(Tier::kDevice), std::min(chunks_.live(), to_work_in));
}

// What would take it is kept in host memory instead, if kernels can use it there.
Bytes Limits::reserve_beside_kept() const {
  return tiers_.gpu.maps_host() ? capacity(Tier::kDevice) / 4 : 0;
}

void Limits::hold_device_limit() {
  device_limit_read_ = Clock::now();
  tiers_.gpu_share.keep_limit_for(100ms);
}

// The part of so much data that needs room in the host tier or the file, and can go to either.
Bytes Limits::overflow_of(Bytes data) const {
  return excess(data, capacity(Tier::kDevice) + chunks_.kept_on_host);
}

HostNeed Limits::host_need() {
  const Residence& residence = chunks_.residence;
  HostNeed need{.promised = overflow_of(chunks_.allocated),
                .live = overflow_of(chunks_.live()),
                .fixed = chunks_.kept_on_host + host_spare()};
  need.least =
      need.fixed + excess(need.live, residence.bytes_in(Tier::kSpill) + tiers_.spill.room());
  // Chunks that are on their way, or fetched early, have room on both sides.
  const Bytes in_passing = need.live > 0 ? host_spare() + capacity(Tier::kDevice) / 8 : 0;
  need.wanted =
      std::max(need.fixed + need.live + in_passing, residence.bytes_in(Tier::kHost) + host_spare());
  need.useful = need.live > 0 ? chunks_.live() + host_spare() : 0;
  need.held = host_pool().held();
  if (const Demand* demand = demands_.front()) {
    need.waiting_since = demands_.waiting_since();
    need.urgent = need.fixed;
    for (const Want& want : demand->wants) {
      const Chunk& chunk = *want.chunk;
      const bool on_host = want.goal == Tier::kHost && chunk.heading != Tier::kDevice;
      if (on_host && chunk.keeps == 0) need.urgent += chunk.size;
    }
  }
  if (const std::uint64_t calls = chunks_.calls; std::exchange(calls_posted_, calls) != calls) {
    last_active_ = Clock::now();
  }
  need.active = !demands_.empty() || since(last_active_) < kIdleAfter;
  return need;
}

GpuShare::Load Limits::load() const {
  const Bytes unmovable = options_.moves ? chunks_.kept_on_device : tiers_.device_account.charged();
  return {chunks_.allocated, unmovable, chunks_.calls, !demands_.empty()};
}

void Limits::share_host_tier() {
  FramePool& host = host_pool();
  const Bytes allowance = tiers_.host_share.post(host_need(), host.capacity_of_account());
  const bool shared = tiers_.host_share.pagers() > 1;
  // Static memory cannot be given back, so whoever allocates first has it.
  host.set_share(shared && options_.moves ? allowance : FramePool::kUnlimited,
                 tiers_.host_share.others(&HostNeed::fixed));
  if (!shared) return;
  // Our chunks' old copies must not keep another GPU's data out of the file.
  Chunk theirs;
  theirs.size = 2 * chunk_size_;
  chunks_.residence.find_spill_room(theirs);
}

Bytes Limits::capacity(Tier tier) const {
  const Bytes spare = tier == Tier::kHost ? host_spare() : 0;
  return round_down(excess(chunks_.residence.pool(tier).capacity(), spare), kGranule);
}

Bytes Limits::movable_capacity(Tier tier) const {
  return excess(capacity(tier),
                tier == Tier::kDevice ? chunks_.kept_on_device : chunks_.kept_on_host);
}

Bytes Limits::operand_capacity() const {
  const Bytes over_the_bus = tiers_.gpu.maps_host() ? movable_capacity(Tier::kHost) : 0;
  return round_down(movable_capacity(Tier::kDevice), chunk_size_) +
         round_down(over_the_bus, chunk_size_);
}

bool Limits::would_exceed_memory(Bytes size) const {
  // Cached blocks count: a pool can give one to an operation, which launches at once.
  return chunks_.allocated + std::min(size, kLargestRequest) > operand_capacity();
}

Overflow Limits::overflow() const {
  if (would_exceed_memory(0)) return Overflow::kMemory;
  // A product has three operands, and attention four.
  const Bytes device = capacity(Tier::kDevice);
  const bool is_crowded = chunks_.allocated > device && chunks_.largest_allocation > device / 4;
  return is_crowded && options_.moves ? Overflow::kDevice : Overflow::kNone;
}

Bytes Limits::spill_needed(Bytes data, Bytes HostNeed::* of_others) const {
  const Bytes off_gpus =
      excess(data, capacity(Tier::kDevice)) + tiers_.host_share.others(of_others);
  const Bytes overflow = excess(off_gpus, capacity(Tier::kHost));
  return overflow > 0 ? overflow + 2 * chunk_size_ * std::max(tiers_.host_share.pagers(), 1) : 0;
}

MemoryInfo Limits::memory_info(MemGetInfo scope) {
  refresh_if_older_than(100ms);
  if (scope == MemGetInfo::kBudget) {
    return {excess(capacity(Tier::kDevice), chunks_.allocated), device_limit()};
  }
  share_host_tier();
  const Bytes in_flight = 2 * chunk_size_ * tiers_.host_share.pagers();
  const Bytes below =
      capacity(Tier::kHost) + excess(tiers_.spill.used() + tiers_.spill.room(), in_flight);
  const Bytes left_to_us =
      capacity(Tier::kDevice) + excess(below, tiers_.host_share.others(&HostNeed::promised));
  return {excess(left_to_us, chunks_.allocated), device_limit() + below};
}

}  // namespace oversub
