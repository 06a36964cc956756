// parts CASE: tests one part of the pager, on the simulated driver, with no pager and no threads.
#include <cstdio>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "base/key_cache.h"
#include "gpu/pager/audit.h"
#include "gpu/pager/block_boundaries.h"
#include "gpu/pager/bookkeeper.h"
#include "gpu/pager/explainer.h"
#include "gpu/pager/fast_path.h"
#include "gpu/pager/granule_filter.h"
#include "gpu/pager/unpaged_memory.h"

#define EXPECT(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::exit(1)

namespace oversub {
namespace {

// 32 MiB of GPU and 64 MiB of host memory, in chunks of 4 MiB, and no spill file.
struct Parts {
  Parts() {
    Ledger::instance().host.set_limit(64 * kMiB);
    Ledger::instance().host_slack = 0;
    limits.start();
  }

  Monitor monitor;
  std::lock_guard<Monitor> lock{monitor};
  PagerOptions options{.device_budget = Amount{32 * kMiB}, .chunk_size = 4 * kMiB};
  Tiers tiers{"", [] {}};
  Chunks chunks{tiers};
  DemandQueue demands;
  Limits limits{monitor, options, tiers, chunks, demands};
};

// All the parts, and an array of one chunk on the GPU. The test is planner and mover itself.
struct Paging : Parts {
  static constexpr std::uint32_t kWord = 0x600dda7a;

  Paging() {
    monitor.catch_up = [this] { bookkeeper.catch_up(); };
    EXPECT(cuMemcpyHtoD(array.address, &kWord, sizeof kWord) == CUDA_SUCCESS);
  }

  // With no scheduler, the engine closes it at each update.
  Backlog& backlog() { return chunks.backlog.set_open(true), chunks.backlog; }
  bool enter(const Lease& lease) { return backlog().add({&operand, 1}, lease); }
  void leave(const Lease& lease, std::optional<Fence> fence = std::nullopt) {
    backlog().add(Backlog::Left{&lease, fence});
  }
  Fence fence() {
    return tiers.fences.issue(tiers.fences.timeline(tiers.gpu.context(), CU_STREAM_LEGACY), 1, 1);
  }
  // Gives the array back to its pool, and lets the calls of grace go by.
  void let_die() {
    blocks.freed(array, std::nullopt);
    chunks.calls += Chunk::kCallsOfGrace;
  }
  void start(Action action) {
    Residence& residence = chunks.residence;
    EXPECT(chunk.idle());
    residence.start(
        action, chunk,
        action == Action::kPageOut ? residence.claim(Tier::kHost, chunk.size) : nullptr);
  }
  // False if the move is cancelled.
  bool finish() {
    Move move = chunks.residence.next();
    if (search.clear(move)) tiers.mover.run(move, 0);
    EXPECT(move.error.empty());
    chunks.residence.finish(move);
    EXPECT(is_sound());
    return !move.cancelled;
  }
  bool is_sound() const { return audit(tiers, chunks, search, allocator).empty(); }
  bool is_intact() const {
    std::uint32_t word = 0;
    return chunks.table.is_resident(array.address) &&
           cuMemcpyDtoH(&word, array.address, sizeof word) == CUDA_SUCCESS && word == kWord;
  }

  Explainer explainer{options, tiers, chunks, limits};
  TableSearch search{monitor, tiers, chunks, [] {}};
  FastPath fast_path{tiers.fences, chunks, search};
  MoveEngine engine{monitor, options, tiers, chunks, demands, limits, search, fast_path};
  Admission admission{monitor, options, tiers, chunks, demands, limits, explainer, search, engine};
  Blocks blocks{monitor, tiers.fences, chunks, fast_path, engine};
  Allocator allocator{monitor, options,   tiers,  chunks, demands,
                      limits,  explainer, search, engine, blocks};
  Bookkeeper bookkeeper{chunks.backlog, engine, admission, blocks};

  const Extent array{allocator.allocate(4 * kMiB), 4 * kMiB};
  // More than the GPU has, so the fast path stays closed.
  const CUdeviceptr ballast = allocator.allocate(40 * kMiB);
  const Operand operand{array};
  Chunk& chunk = chunks.of(array).front();
};

void monitor_relocks_after_an_error() {
  Monitor monitor;
  monitor.lock();
  std::atomic<bool> has_entered = false;
  try {
    monitor.unlocked([&] {
      std::jthread([&] { const auto lock = monitor.lock_eagerly(); }).join();
      throw std::runtime_error("");
    });
  } catch (const std::runtime_error&) {
  }
  const std::jthread other([&] {
    const std::lock_guard lock(monitor);
    has_entered = true;
    monitor.changed.notify_all();
  });
  std::this_thread::sleep_for(50ms);
  EXPECT(!has_entered);
  EXPECT(monitor.changed.wait_for(60s, [&] { return has_entered.load(); }));
  monitor.unlock();
}

void timeouts_depend_on_what_is_wrong() {
  const PagerOptions options{.stall_timeout = 96s};
  std::vector<Want> wants;
  Demand demand{wants};
  EXPECT(!demand.timeout(96s, true, options));
  EXPECT(demand.timeout(97s, false, options) == Timeout::kStalled);
  demand.over_the_bus = true;
  EXPECT(!demand.timeout(2s, true, options) && !demand.timeout(3s, false, options));
  EXPECT(demand.timeout(3s, true, options) == Timeout::kImmovable);
  demand.fits = false;
  EXPECT(!demand.timeout(1s, false, options));
  EXPECT(demand.timeout(2s, false, options) == Timeout::kOversized);
}

void overlapping_waits_count_once() {
  std::vector<Want> wants;
  Demand first{wants}, second{wants};
  DemandQueue queue;
  const Instant start = Clock::now();
  queue.push(first);
  queue.push(second);
  std::this_thread::sleep_for(20ms);
  queue.rotate();
  EXPECT(queue.front() == &second);
  queue.remove(second);
  queue.remove(first);
  const Duration stalled = queue.stalled();
  EXPECT(!queue.front() && stalled >= 20ms && stalled <= since(start));
  EXPECT(queue.stalled() == stalled);
}

void limits_leave_out_spares_and_keeps() {
  Parts parts;
  Limits& limits = parts.limits;
  EXPECT(limits.capacity(Tier::kDevice) == 30 * kMiB && limits.capacity(Tier::kHost) == 56 * kMiB);
  EXPECT(limits.operand_capacity() == 84 * kMiB);
  EXPECT(limits.spill_needed(86 * kMiB, &HostNeed::live) == 0);
  EXPECT(limits.spill_needed(90 * kMiB, &HostNeed::live) == 12 * kMiB);
  parts.chunks.kept_on_device = 8 * kMiB;
  EXPECT(limits.operand_capacity() == 76 * kMiB);
  // The driver's own memory never takes more than half.
  limits.count_driver_memory(kGiB, Charge::kUpToHalf);
  EXPECT(limits.capacity(Tier::kDevice) == 14 * kMiB);
}

void refusal_names_what_would_fit() {
  Parts parts;
  parts.chunks.allocated = 40 * kMiB;
  const Explainer explainer(parts.options, parts.tiers, parts.chunks, parts.limits);
  const std::string_view expected[] = {"cannot allocate 1.00 GiB", "40 MiB is allocated",
                                       "Up to 42 MiB would fit", "--spill-dir"};
  const std::string message = explainer.cannot_allocate(kGiB, Lack::kSpill).what();
  std::puts(message.c_str());
  for (const std::string_view part : expected) EXPECT(message.find(part) != message.npos);
}

void fast_path_pins_until_its_calls_have_left() {
  Parts parts;
  TableSearch search(parts.monitor, parts.tiers, parts.chunks, [] {});
  FastPath path(parts.tiers.fences, parts.chunks, search);
  const auto allocation = parts.chunks.table.make(4 * kMiB, 4 * kMiB);
  parts.chunks.table.publish(allocation);
  Chunk& chunk = allocation->chunks.front();
  path.update(true);
  EXPECT(!path.is_open());
  chunk.mapped = true;
  path.update(true);
  EXPECT(path.enter());

  path.update(false);
  path.update(true);
  EXPECT(!path.is_open() && chunk.pins == 1);
  EXPECT(path.leave());
  path.update(false);
  EXPECT(chunk.pins == 0 && search.is_exposed(chunk));
}

void call_cancels_a_page_out() {
  Paging paging;
  paging.chunk.awaits_scan = 0;
  const Lease lease;
  EXPECT(paging.enter(lease));
  paging.start(Action::kPageOut);
  paging.monitor.catch_up();
  EXPECT(paging.is_sound());
  EXPECT(!paging.finish() && paging.is_intact());
  paging.leave(lease);
  paging.monitor.catch_up();

  // This one has left the driver, and its work is still to finish.
  EXPECT(paging.enter(lease));
  paging.leave(lease, paging.fence());
  paging.start(Action::kPageOut);
  EXPECT(!paging.finish() && paging.is_intact());

  while (!paging.chunk.idle()) paging.tiers.fences.poll(true);
  paging.start(Action::kPageOut);
  EXPECT(paging.finish() && paging.chunk.home == Tier::kHost);
}

void use_cancels_a_drop() {
  Paging paging;
  const Lease lease;
  paging.let_die();
  EXPECT(paging.enter(lease));
  paging.leave(lease);
  paging.start(Action::kDrop);
  EXPECT(!paging.finish() && paging.is_intact());

  paging.let_die();
  EXPECT(paging.backlog().add(Backlog::Reused{paging.array, 1}));
  paging.start(Action::kDrop);
  EXPECT(!paging.finish() && paging.is_intact());

  paging.let_die();
  paging.start(Action::kDrop);
  EXPECT(paging.finish() && paging.chunk.home == Tier::kNone);
}

void drop_leaves_the_next_array_its_grace() {
  Paging paging;
  const Lease lease;
  paging.let_die();
  EXPECT(paging.backlog().add(Backlog::Reused{paging.array, 1}) && paging.enter(lease));
  paging.leave(lease);
  EXPECT(paging.backlog().add(Backlog::Freed{paging.array, 1}));
  paging.start(Action::kDrop);
  EXPECT(!paging.finish() && paging.is_intact());
}

void backlog_refuses_what_may_not_be_in_place() {
  Paging paging;
  Lease lease;
  lease.tables_version = BuiltTables::instance().version();
  BuiltTables::instance().link({paging.ballast, 512}, paging.array.address);
  EXPECT(!paging.enter(lease));
  lease.tables_version.reset();

  paging.chunks.backlog.set_open(false);
  EXPECT(!paging.chunks.backlog.add({&paging.operand, 1}, lease));
  const Operand partly_there{{paging.ballast, 1}};
  EXPECT(!paging.backlog().add({&partly_there, 1}, lease));

  paging.start(Action::kPageOut);
  EXPECT(!paging.enter(lease) && !paging.backlog().add(Backlog::Reused{paging.array, 1}));
  EXPECT(paging.finish() && !paging.enter(lease));
}

void entries_are_applied_in_order() {
  Paging paging;
  const Lease first, second;
  // A lease's address comes back, with its thread's next call or with another thread.
  EXPECT(paging.enter(first) && paging.enter(second));
  paging.leave(first);
  EXPECT(paging.enter(first));
  paging.leave(second);
  EXPECT(paging.backlog().add(Backlog::Freed{paging.array}));
  paging.monitor.catch_up();
  EXPECT(paging.chunk.pins == 1 && paging.chunk.dead_from == 3 + Chunk::kCallsOfGrace);

  paging.leave(first);
  EXPECT(paging.backlog().add(Backlog::Reused{paging.array, 7}));
  EXPECT(paging.backlog().add(Backlog::Freed{paging.array, 7}));
  EXPECT(paging.backlog().add(Backlog::Reused{paging.array, 8}));
  EXPECT(paging.backlog().add(Backlog::Freed{paging.array, 7}));  // Late, and so void.
  paging.monitor.catch_up();
  EXPECT(paging.chunk.pins == 0 && paging.chunk.dead_from == 0);
  EXPECT(!paging.chunks.table.is_pooled(paging.array.address));

  EXPECT(paging.backlog().add(Backlog::Freed{paging.array}) && paging.enter(first));
  paging.monitor.catch_up();
  EXPECT(paging.chunks.table.is_pooled(paging.array.address) && paging.chunk.dead_from == 0);
}

// A call on that path revives a block only if it sees that the block has been freed.
void fast_path_opens_only_after_the_last_entry() {
  Paging paging;
  const Lease lease;
  EXPECT(paging.enter(lease));
  paging.leave(lease);
  paging.chunks.backlog.set_open(false);
  paging.allocator.free(paging.ballast, std::nullopt);
  bool has_entered = false;
  paging.chunks.backlog.take([&](const Backlog::Batch&) {
    paging.engine.update_pressure();
    EXPECT(!paging.fast_path.is_open());
    has_entered = true;
  });
  paging.engine.update_pressure();
  EXPECT(has_entered && paging.fast_path.is_open());
}

void boundaries_agree_with_a_sorted_set() {
  std::mt19937_64 random(1);
  const auto any_extent = [&] {
    return Extent{kGiB + random() % 256 * kMiB, (1 + random() % (1 << random() % 8)) * kMiB};
  };
  BlockBoundaries boundaries;
  std::set<CUdeviceptr> expected;
  for (int step = 0; step < 100000; ++step) {
    const Extent changed = any_extent();
    expected.erase(expected.lower_bound(changed.address), expected.upper_bound(changed.end()));
    if (step % 4 == 0) {
      boundaries.remove(changed);
    } else {
      boundaries.add(changed);
      expected.insert({changed.address, changed.end()});
    }
    const Extent allocation = any_extent();
    const CUdeviceptr address = allocation.address + random() % (allocation.size / kMiB + 1) * kMiB;
    CUdeviceptr start = allocation.address, end = allocation.end();
    for (const CUdeviceptr each : expected) {
      if (allocation.contains(each)) each <= address ? start = each : end = std::min(end, each);
    }
    EXPECT(boundaries.block_at(address, allocation) == (Extent{start, end - start}));
  }
}

void filter_misses_no_range() {
  GranuleFilter filter, other;
  filter.add({5 * kGranule - 1, 2});
  EXPECT(filter.may_overlap({4 * kGranule, 1}) && filter.may_overlap({5 * kGranule, 1}));
  EXPECT(!filter.may_overlap({0, 4 * kGranule}) && !filter.may_overlap({6 * kGranule, kGiB}));
  EXPECT(filter.may_overlap({0, ~Bytes{0}}));
  other.add({9 * kGranule, 8});
  filter.assign(other);
  EXPECT(filter.may_overlap({9 * kGranule, 1}) && !filter.may_overlap({5 * kGranule, 1}));
}

void colliding_keys_are_all_remembered() {
  KeyCache<1> cache;
  for (std::uint64_t key = 1; key <= 8; ++key) cache.insert(key);
  cache.erase(3);
  for (std::uint64_t key = 1; key <= 9; ++key)
    EXPECT(cache.contains(key) == (key != 3 && key != 9));
}

void stray_words_lead_to_no_window() {
  Parts parts;
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    const FramePtr frame = parts.chunks.residence.claim(tier, 4 * kMiB);
    for (const Bytes offset : {Bytes{0}, 4 * kMiB - 8})
      EXPECT(!UnpagedMemory::instance().find(frame->window() + offset));
  }
  // The program's own mappings are found, also where a window has been.
  const FramePtr frame = parts.chunks.residence.claim(Tier::kDevice, 4 * kMiB);
  CUdeviceptr own;
  EXPECT(cuMemAddressReserve(&own, 4 * kMiB, 0, 0, 0) == CUDA_SUCCESS);
  parts.tiers.gpu.map(own, 4 * kMiB, frame->handle());
  EXPECT(UnpagedMemory::ask_driver(own));
}

void moves_fail_in_two_ways_by_turns() {
  Paging race;
  for (int turn = 0; turn < 6; ++turn) {
    race.start(Action::kUnmap);
    Move move = race.chunks.residence.next();
    move.mapped = true;
    move.error = turn % 2 ? "the copy failed" : "the hash failed";
    race.chunks.residence.finish(move);
  }
  EXPECT(race.is_intact());
}

void small_writes_take_turns_with_large_transfers() {
  using enum DiskThrottle::Kind;
  DiskThrottle disk;
  std::atomic<int> large{0}, small{0}, large_turns{0}, small_turns{0};
  std::vector<std::jthread> movers;
  for (const auto kind :
       {kRead, kRead, kRead, kRead, kWrite, kSmallWrites, kSmallWrites, kSmallWrites}) {
    movers.emplace_back([&, kind] {
      auto &own = kind == kSmallWrites ? small : large, &other = &own == &small ? large : small;
      // Either kind could keep the disk busy for ever.
      while (std::min<int>(large_turns, small_turns) < 300) {
        const DiskThrottle::Permit permit(disk, kind, 32 * kMiB);
        ++own;
        std::this_thread::sleep_for(500us);
        const int turns = ++(kind == kSmallWrites ? small_turns : large_turns);
        EXPECT(turns < 10'000 && other == 0 && large <= 3);
        --own;
      }
    });
  }
}

}  // namespace
}  // namespace oversub

int main(int, char** arguments) {
  using namespace oversub;
  CUcontext context;
  EXPECT(cuInit(0) == CUDA_SUCCESS && cuDevicePrimaryCtxRetain(&context, 0) == CUDA_SUCCESS);
  cuCtxSetCurrent(context);
  const std::map<std::string, void (*)()> cases = {
      {"monitor", monitor_relocks_after_an_error},
      {"timeouts", timeouts_depend_on_what_is_wrong},
      {"queue", overlapping_waits_count_once},
      {"limits", limits_leave_out_spares_and_keeps},
      {"explainer", refusal_names_what_would_fit},
      {"fast_path", fast_path_pins_until_its_calls_have_left},
      {"page_out_race", call_cancels_a_page_out},
      {"drop_race", use_cancels_a_drop},
      {"drop_grace", drop_leaves_the_next_array_its_grace},
      {"backlog_refusals", backlog_refuses_what_may_not_be_in_place},
      {"backlog_order", entries_are_applied_in_order},
      {"backlog_fast_path", fast_path_opens_only_after_the_last_entry},
      {"windows", stray_words_lead_to_no_window},
      {"errors", moves_fail_in_two_ways_by_turns},
      {"boundaries", boundaries_agree_with_a_sorted_set},
      {"filter", filter_misses_no_range},
      {"disk_turns", small_writes_take_turns_with_large_transfers},
      {"key_cache", colliding_keys_are_all_remembered}};
  cases.at(arguments[1])();
  std::puts("ok");
}
