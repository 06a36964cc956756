#pragma once

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "budget/process_table.h"
#include "budget/shared_text.h"

// The file that the processes of one budget share. Raise `kVersion` with any change to it.
namespace oversub {

// A size that was asked for, in one word so that the first to ask wins. 0 is automatic.
struct AskedSize {
  static constexpr std::uint64_t kIsShare = std::uint64_t{1} << 63;
  static constexpr double kWhole = 1e12;

  static AskedSize bytes(Bytes size) { return {std::min(size, kIsShare - 2) + 1}; }
  static AskedSize share(double fraction) {
    return {kIsShare | static_cast<std::uint64_t>(fraction * kWhole + 0.5)};
  }

  explicit operator bool() const { return word != 0; }
  Bytes size() const { return word & kIsShare ? 0 : word - 1; }
  double fraction() const { return word & kIsShare ? (word & ~kIsShare) / kWhole : 0; }
  Bytes of(Bytes total) const { return size() + static_cast<Bytes>(fraction() * total); }

  std::uint64_t word = 0;
};

enum class BudgetKind { kHost, kSpill, kDevice };

// A file that a member has just created in RAM, on its way to the scan.
struct NewFile {
  enum class Stage { kVacant, kWriting, kReady };

  std::atomic<Stage> stage;
  pid_t pid;
  int descriptor;
  std::uint64_t owner, device, inode;
  std::array<char, 216> folder;
};

struct alignas(64) BudgetHeader : TableHeader {
  static constexpr std::uint32_t kVersion = 5;

  std::atomic<std::uint64_t>& asked(BudgetKind kind) { return sizes[static_cast<int>(kind)]; }

  std::array<std::atomic<std::uint64_t>, 3> sizes;
  std::atomic<Bytes> host_peak, spill_peak;
  SharedWakeup watchdogs, scan;

  // As a governor last set them, for the members that have none.
  std::atomic<Bytes> host_limit, signal_at, end_at, spill_limit;
  std::atomic<Duration> grace_period;
  std::array<std::atomic<char>, 200> cause;

  // From the last scan of shared pages. Unmanaged children are descendants of members that have no
  // slot.
  std::atomic<Bytes> unmanaged;
  std::atomic<Bytes> machine_shared;
  std::atomic<pid_t> largest_unmanaged;
  std::atomic<Bytes> largest_unmanaged_holds;
  std::atomic<Bytes> unmanaged_blame;
  std::atomic<Instant> ending_unmanaged_until;

  // Members' files in RAM: their size at the last scan, and the folder that had most.
  std::array<NewFile, 64> new_files;
  // Those notifications of `scan` that only ask it to take the reports.
  std::atomic<std::uint32_t> wakeups_for_new_files;
  std::atomic<bool> has_ram_files;
  std::atomic<Bytes> in_ram_files;
  SharedText<216> ram_folder;
};

struct alignas(64) BudgetSlot : TableSlot {
  std::atomic<Bytes> host_charged, spill_charged, managed, charged_to_cgroup;

  // What the kernel says that it holds, shared pages in full. `anonymous` includes `swapped`, and
  // `unshared` is page tables and the driver's pages.
  std::atomic<Bytes> anonymous, swapped, shared, unshared, cached;

  // What it could give up, of ordinary memory and of chunks and cache.
  std::atomic<Bytes> movable_held, movable_rest;
  // What it should have given up already.
  std::atomic<Bytes> behind;
  // How much more it could put to use, and the part of that in arrays that it is filling.
  std::atomic<Bytes> could_use, coming;
  // How much more it must have.
  std::atomic<Bytes> wanted;
  std::atomic<Instant> waiting_since;
  // How far it has grown since the budget was last kept.
  std::atomic<Bytes> blame;
  std::atomic<std::uint64_t> progress;
  // The cache that it needs to stop thrashing, since when, and what it has while it is its turn.
  std::atomic<Bytes> window_claimed, window_granted;
  std::atomic<Instant> window_claimed_at;
  std::atomic<bool> is_busy, is_streaming, is_ending;

  // The scan writes these: the parts of shared pages that count in other processes.
  std::atomic<Bytes> anonymous_elsewhere, shared_elsewhere, shared_at_scan;
  // And the pages of its files in RAM that no process maps.
  std::atomic<Bytes> unmapped;

  // The library that holds most past malloc, as of when the budget was last nearly full.
  SharedText<32> library;
  std::atomic<Bytes> library_holds;

  // The last of its descendants to be ended, and until when its own failure may be due to that.
  std::atomic<pid_t> ended_descendant;
  std::atomic<Instant> may_follow_until;

  // What it is pinning now, and what will be resident after that.
  std::atomic<Bytes> claimed, claimed_level;
  // All that it has ever pinned, and the same when the last scan began.
  std::atomic<Bytes> pinned, pinned_at_scan;

  Bytes resident() const { return anonymous + shared + unshared; }
  Bytes all_claims() const {
    const Bytes first = claimed;  // A claim that ends is added to `pinned` before it leaves this.
    return first + pinned;
  }
  Bytes still_to_pin() const { return std::min<Bytes>(claimed, excess(claimed_level, resident())); }
};

using BudgetTable = ProcessTable<BudgetHeader, BudgetSlot>;

// Null until this process joins one.
BudgetTable* shared_budget();

// Moves this process, with all that it has charged, into `budget`. If every slot is taken it
// returns false, unless `even_without_slot`: the process then counts as an unmanaged child does.
bool join_budget(BudgetTable& budget, bool even_without_slot);

// For a forked child, whose `inherited` anonymous bytes count in its parent. It is an unmanaged
// child until it takes a slot.
void leave_slot_to_parent(Bytes inherited);
void take_slot_after_fork();

// Has every member look at the budget again.
void wake_watchdogs();
// The same, and waits a moment for their figures. Those of the dead are dropped.
void refresh_others();

}  // namespace oversub
