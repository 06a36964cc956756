#include "observe/attribution/registry.h"

#include <array>
#include <list>
#include <map>
#include <tuple>
#include <utility>

#include "intercept/hook.h"
#include "observe/attribution/guarded.h"
#include "observe/attribution/origin.h"
#include "observe/attribution/traced.h"

namespace oversub::insight {
namespace {

constexpr int kMostDevices = 64;
constexpr std::size_t kMostBlocksKept = 1 << 14;

struct Segment : Allocation {
  Traced traced;
};

struct Block {
  Bytes size = 0;  // 0 while it lies in the pool.
  const Site* site = nullptr;
  Segment* segment = nullptr;  // Null if we did not see it allocated, or it is not contiguous.
  std::uint64_t ticket = 0;
  int device = 0;
  Pool pool = Pool::kNone;
  Traced traced;
};

// Written under the registry's lock.
constinit std::atomic<Bytes> g_live{0};
constinit std::atomic<Bytes> g_next_peak{1};
constinit std::atomic<void (*)()> g_note_peak{nullptr};
constinit std::atomic<bool> g_has_allocated_in_order{false};

void add_to_live(std::int64_t change) {
  g_live.store(g_live.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
}

using PoolKey = std::pair<Pool, int>;

struct Registry : EmptyAfterFork {
  Segment* segment_at(CUdeviceptr address) {
    const auto after = segments.upper_bound(address);
    if (after == segments.begin()) return nullptr;
    Segment& segment = std::prev(after)->second;
    return address - segment.address < segment.size ? &segment : nullptr;
  }

  // Pools hand the same addresses out again, and walking the tree misses the cache at each level.
  Block* find_block(CUdeviceptr address) {
    Shortcut& shortcut = shortcut_to(address);
    if (shortcut.address == address) return shortcut.block;
    const auto found = blocks.find(address);
    if (found == blocks.end()) return nullptr;
    shortcut = {address, &found->second};
    return shortcut.block;
  }

  void erase_block(CUdeviceptr address) {
    shortcut_to(address) = {};
    blocks.erase(address);
  }

  // What is in use changes by so much.
  void count(const Block& block, std::int64_t change) {
    add_to_live(change);
    if (!block.segment) return void(in_stray_blocks[{block.pool, block.device}] += change);
    block.segment->in_blocks = block.segment->in_blocks.value_or(0) + change;
  }

  Traced empty(Block& block) {
    count(block, -std::exchange(block.size, 0));
    return std::exchange(block.traced, {});
  }

  void remove(CUdeviceptr address, std::list<Traced>& ended) {
    const auto found = segments.find(address);
    if (found == segments.end()) return;
    const auto last = blocks.lower_bound(address + found->second.size);
    for (auto each = blocks.lower_bound(address); each != last;) {
      if (each->second.size > 0) ended.push_back(empty(each->second));
      erase_block(each++->first);
    }
    if (found->second.pool == Pool::kNone) add_to_live(-found->second.size);
    ended.push_back(found->second.traced);
    segments.erase(found);
  }

  std::map<CUdeviceptr, Segment> segments;
  // A block keeps its entry while its segment lives, so that reusing it is quick.
  std::map<CUdeviceptr, Block> blocks;
  std::map<PoolKey, Bytes> in_stray_blocks;
  std::uint64_t tickets = 0;

 private:
  struct Shortcut {
    CUdeviceptr address = 0;
    Block* block = nullptr;
  };
  Shortcut& shortcut_to(CUdeviceptr address) { return shortcuts_[hash_to_12_bits(address)]; }

  std::array<Shortcut, 4096> shortcuts_;
};

// One more than the figure, or 0 for none.
constinit std::array<std::array<std::atomic<Bytes>, kMostDevices>, 3> g_pool_use{};
constinit thread_local int t_in_cupy_pool = 0;

std::atomic<Bytes>* pool_use(Pool pool, int device) {
  return device >= 0 && device < kMostDevices ? &g_pool_use[static_cast<int>(pool)][device]
                                              : nullptr;
}

// For segments whose blocks are not recorded: the pool's figure, less the blocks that are.
void share_out_use(std::deque<Holding>& all, const std::map<PoolKey, Bytes>& in_stray_blocks) {
  struct Sums {
    Bytes recorded = 0, unrecorded_room = 0;
  };
  std::map<PoolKey, Sums> sums;
  for (const Holding& each : all) {
    Sums& sum = sums[{each.pool, each.device}];
    each.is_exact ? sum.recorded += each.live : sum.unrecorded_room += each.size;
  }
  for (Holding& each : all) {
    if (each.is_exact) continue;
    const PoolKey key{each.pool, each.device};
    const auto* figure = pool_use(each.pool, each.device);
    Bytes used = 0;
    if (records_every_block()) {
      used = in_stray_blocks.contains(key) ? in_stray_blocks.at(key) : 0;
    } else if (const Bytes total = figure ? figure->load() : 0) {
      used = excess(total - 1, sums[key].recorded);
    } else {
      continue;
    }
    const Bytes room = sums[key].unrecorded_room;
    each.live = static_cast<Bytes>(__uint128_t{each.size} * std::min(used, room) / room);
    each.is_exact = true;
  }
}

void forget_allocation(CUdeviceptr address) {
  std::list<Traced> ended;
  Guarded<Registry>()->remove(address, ended);
  for (const Traced& each : ended) each.end();
}

std::string name_of(Pool pool) { return std::string(pool == Pool::kCupy ? kCupyName : kTorchName); }

std::string describe(const Holding& holding) {
  if (holding.pool != Pool::kNone) return "segments of small " + name_of(holding.pool) + " arrays";
  return (holding.kind == Allocation::Kind::kManaged ? "managed allocations by "
                                                     : "allocations by ") +
         std::string(holding.library);
}

}  // namespace

bool records_every_block() { return trace::on() || hook::is_observing_only(); }

void add_allocation(const Allocation& allocation) {
  forget_allocation(allocation.address);  // Of a context whose end we did not see.
  const auto memory = allocation.pool == Pool::kNone ? trace::Memory::kGpu : trace::Memory::kPool;
  const Traced traced({allocation.address, allocation.size, 0, memory, allocation.device},
                      allocation.site);
  if (allocation.kind == Allocation::Kind::kOrdered) g_has_allocated_in_order = true;
  const Guarded<Registry> registry;
  registry->segments.emplace(allocation.address, Segment{allocation, traced});
  if (allocation.pool == Pool::kNone) add_to_live(allocation.size);
}

void remove_allocation(CUdeviceptr address) {
  note_possible_peak();
  forget_allocation(address);
}

void remove_allocations_of(CUcontext context) {
  for (const Holding& each : holdings()) {
    if (each.context == context) forget_allocation(each.address);
  }
}

std::uint64_t add_block(Pool pool, int device, CUdeviceptr address, Bytes size) {
  const Exemption exemption;
  const Site* site = python_site();
  if (!site) site = unknown_site();
  const Traced traced({address, size, 0, trace::Memory::kGpu, device, true}, site);
  Traced replaced;
  std::uint64_t ticket;
  {
    const Guarded<Registry> registry;
    Block* known = registry->find_block(address);
    Block& block = known ? *known : registry->blocks[address];
    if (block.size > 0) replaced = registry->empty(block);
    Segment* segment = block.segment ? block.segment : registry->segment_at(address);
    if (segment && std::exchange(segment->pool, pool) == Pool::kNone) add_to_live(-segment->size);
    block = {size, site, segment, ticket = ++registry->tickets, device, pool, traced};
    registry->count(block, size);
  }
  replaced.end();
  return ticket;
}

void remove_block(CUdeviceptr address, std::optional<std::uint64_t> ticket) {
  const Exemption exemption;
  note_possible_peak();
  Traced ended;
  {
    const Guarded<Registry> registry;
    Block* known = registry->find_block(address);
    if (!known) return;
    Block& block = *known;
    if (ticket.value_or(block.ticket) != block.ticket || block.size == 0) return;
    const bool stays = block.segment && registry->blocks.size() <= kMostBlocksKept;
    ended = registry->empty(block);
    if (!stays) registry->erase_block(address);
  }
  ended.end();
}

void set_pool_use(Pool pool, int device, std::optional<Bytes> used) {
  if (auto* figure = pool_use(pool, device)) {
    figure->store(used ? *used + 1 : 0, std::memory_order_relaxed);
  }
}

void note_torch_block(CUdeviceptr address, std::int64_t change, Bytes used, int device) {
  set_pool_use(Pool::kTorch, device, used);
  const Bytes size = std::abs(change);
  if (size == 0 || (size < kSmallestTorchBlock && !records_every_block())) return;
  change > 0 ? void(add_block(Pool::kTorch, device, address, size)) : remove_block(address);
}

bool has_allocated_in_order() { return g_has_allocated_in_order; }

void before_leaving_peak(void (*note)()) { g_note_peak = note; }

void note_possible_peak() {
  const Bytes live = g_live.load(std::memory_order_relaxed);
  if (live < g_next_peak.load(std::memory_order_relaxed) || !hook::is_observing_only()) return;
  g_next_peak = live + std::max(live / 16, kMiB);  // Each note takes a millisecond.
  if (const auto note = g_note_peak.load()) note();
}

InCupyPool::InCupyPool() { ++t_in_cupy_pool; }

InCupyPool::~InCupyPool() { --t_in_cupy_pool; }

bool InCupyPool::active() { return t_in_cupy_pool > 0; }

std::deque<Holding> holdings() {
  std::deque<Holding> all;
  std::map<PoolKey, Bytes> in_stray_blocks;
  {
    const Guarded<Registry> registry;
    for (const auto& [address, each] : registry->segments) {
      all.push_back({each, std::min(each.in_blocks.value_or(each.size), each.size),
                     each.in_blocks || each.pool == Pool::kNone});
    }
    in_stray_blocks = registry->in_stray_blocks;
  }
  share_out_use(all, in_stray_blocks);
  return all;
}

std::deque<Holder> gpu_holders() {
  std::map<std::tuple<int, const Site*, std::string>, Holder> groups;
  const auto add = [&](int device, const std::string& what, const Site* site, Bytes size) {
    Holder& holder =
        groups.try_emplace({device, site->line, what}, Holder{device, what, site, 0, 0})
            .first->second;
    holder.size += size;
    ++holder.count;
  };
  for (const Holding& each : holdings()) {
    const bool stands_for_blocks = !each.in_blocks && !records_every_block();
    if (each.live > 0 && (each.pool == Pool::kNone || stands_for_blocks)) {
      add(each.device, describe(each), each.site, each.live);
    }
  }
  for (const Guarded<Registry> registry; const auto& [address, block] : registry->blocks) {
    if (block.size > 0) add(block.device, name_of(block.pool) + " arrays", block.site, block.size);
  }
  std::deque<Holder> holders;
  for (auto& [key, holder] : groups) holders.push_back(std::move(holder));
  return holders;
}

}  // namespace oversub::insight
