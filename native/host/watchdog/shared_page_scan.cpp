#include "host/watchdog/shared_page_scan.h"

#include <sys/wait.h>

#include <algorithm>
#include <utility>

#include "base/own_threads.h"
#include "budget/budget_table.h"
#include "host/libraries/ram_files.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/processes.h"
#include "host/watchdog/unmanaged_children.h"

namespace oversub::host {
namespace {

constexpr Duration kLookForChildren = 250ms;
// A program that forks without end must still be counted.
constexpr int kMostRetries = 2;
constexpr Bytes kGrowthPerMicrosecond = 2 * kKiB;
// Less than this is not worth a walk of every page table.
constexpr Bytes kLittleSharing = 4 * kMiB;

bool has_children() {
  siginfo_t child;
  return waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

enum class Among { kAll, kVisible };

bool is_first_to_answer(const BudgetTable& budget, Among among) {
  const Instant now = Clock::now();
  for (const BudgetSlot& slot : budget.slots()) {
    if (&slot == &budget.own()) return true;
    if (among == Among::kVisible && !slot.is_visible()) continue;
    if (slot.owner != 0 && slot.is_responsive(now)) return false;
  }
  return false;
}

std::set<pid_t> visible_members(const BudgetTable& budget) {
  std::set<pid_t> members;
  for (const BudgetSlot& slot : budget.slots()) {
    if (slot.owner != 0 && slot.is_visible()) members.insert(slot.pid);
  }
  return members;
}

struct Count {
  ProcessId process;
  BudgetSlot* slot = nullptr;  // null for an unmanaged child
  std::uint64_t owner = 0;
  Bytes pinned = 0;
  std::optional<MemoryStatus> resident;
  Proportional share;
  std::uint64_t faults = 0;
  bool is_in_doubt = false;

  // What it has let go of since it last looked, by exit or exec too, may already count in those
  // that were read after it.
  Bytes anonymous_elsewhere() const {
    if (!resident) return slot->anonymous;
    return std::max(share.anonymous_elsewhere, excess(slot->anonymous, share.anonymous));
  }
  Bytes shared() const { return resident ? resident->shared : slot->shared.load(); }
  Bytes shared_elsewhere() const { return excess(shared(), resident ? share.shared : 0); }
  bool has_slot() const { return slot && slot->owner == owner; }
};

class SharedPageScan {
 public:
  void run() {
    for (;;) {
      BudgetTable& budget = *shared_budget();
      const std::uint32_t requests = requests_for_scan(budget.header());
      const auto start = thread_time();
      Duration rest = kLookForChildren;
      try {
        if (is_first_to_answer(budget, Among::kVisible) && take(budget)) {
          rest = rest_after(thread_time() - start);
        }
      } catch (const std::bad_alloc&) {
      }
      // However often it is asked for.
      const Duration least_rest = std::min(4 * (thread_time() - start), rest);
      rest_for(least_rest, budget.header(), std::nullopt);
      rest_for(rest - least_rest, budget.header(), requests);
    }
  }

 private:
  static Duration thread_time() { return time_on(CLOCK_THREAD_CPUTIME_ID); }

  static std::uint32_t requests_for_scan(BudgetHeader& header) {
    return header.scan.ticket() - header.wakeups_for_new_files;
  }

  // Or until there is a request beyond those that are `known`. Reports of new files cannot wait for
  // the next scan, since there is room for few.
  void rest_for(Duration time, BudgetHeader& header, std::optional<std::uint32_t> known) {
    for (const Instant end = Clock::now() + time; Clock::now() < end;) {
      const auto ticket = header.scan.ticket();
      if (known && requests_for_scan(header) != *known) return;
      try {
        if (counts_unmanaged_) ram_files_.take_reports(header);
      } catch (const std::bad_alloc&) {
      }
      header.scan.wait(ticket, std::max(end - Clock::now(), Duration{}));
    }
  }

  // Returns whether there was anyone to count.
  bool take(BudgetTable& budget) {
    budget.sweep(true);
    std::vector<Count> counts;
    for (BudgetSlot& slot : budget.slots()) {
      if (slot.owner == 0 || !slot.is_visible()) continue;
      counts.push_back({{slot.pid}, &slot, slot.owner, slot.pinned});
    }
    // Each PID namespace has its own scan, but the file has room for the unmanaged children of one.
    counts_unmanaged_ = is_first_to_answer(budget, Among::kAll);
    if (counts.size() > 1 || !unmanaged_.empty() || has_children()) {
      for (ProcessId id : descendants_.find(visible_members(budget))) counts.push_back({id});
    }
    measure(counts);
    if (counts.size() > 1 && has_newcomer(budget, counts) && ++retries_ <= kMostRetries) {
      walked_.clear();
      return true;
    }
    retries_ = 0;
    if (counts_unmanaged_) {
      std::vector<pid_t> processes;
      for (const Count& count : counts) processes.push_back(count.process.pid);
      ram_files_.measure(budget.header(), processes, read_state().room() / 8);
    }
    publish(budget, counts);
    if (counts_unmanaged_) unmanaged_.end_one_if_to_blame(budget.header());
    return counts.size() > 1;
  }

  // A process that was forked meanwhile has lowered the others' shares, and its own is missing.
  bool has_newcomer(const BudgetTable& budget, const std::vector<Count>& counts) {
    std::set<pid_t> now = visible_members(budget);
    for (const ProcessId id : descendants_.find(now)) now.insert(id.pid);
    for (const Count& count : counts) now.erase(count.process.pid);
    return std::ranges::any_of(now, [](pid_t pid) { return forked_from(pid).has_value(); });
  }

  void measure(std::vector<Count>& counts) {
    for (Count& count : counts) {
      if (!(count.resident = resident_in(count.process.pid))) continue;
      count.share = {count.resident->anonymous, 0, count.resident->shared};
      if (counts.size() > 1) count.faults = page_faults_in(count.process.pid);
    }
    if (counts.size() < 2 || reuse_last_walk(counts)) return;
    // So that their own figures are no older than ours.
    wake_watchdogs();
    walk_page_tables(counts);
    walked_ = counts;
  }

  // It still holds if the processes shared next to nothing, or have done next to nothing since.
  bool reuse_last_walk(std::vector<Count>& counts) const {
    const auto is_same = [](const Count& now, const Count& then) {
      return now.process == then.process && now.owner == then.owner && now.resident &&
             then.resident && !then.is_in_doubt;
    };
    if (!std::ranges::equal(counts, walked_, is_same)) return false;
    const auto distance = [](Bytes a, Bytes b) { return std::max(a, b) - std::min(a, b); };
    Bytes overlap = 0, shared_change = 0, anonymous_change = 0;
    for (std::size_t index = 0; index < counts.size(); ++index) {
      const Count &now = counts[index], &then = walked_[index];
      overlap += then.share.anonymous_elsewhere + then.shared_elsewhere();
      shared_change += distance(now.resident->shared, then.resident->shared);
      anonymous_change += distance(now.resident->anonymous, then.resident->anonymous) +
                          (now.faults - then.faults) * getpagesize();
    }
    if (shared_change >= kLittleSharing) return false;
    if (anonymous_change >= kLittleSharing) return overlap < kLittleSharing;
    for (std::size_t index = 0; index < counts.size(); ++index) {
      const Bytes pinned = counts[index].pinned;
      (counts[index] = walked_[index]).pinned = pinned;
    }
    return true;
  }

  // The processes are read one after another, so a page that changes hands meanwhile could count
  // twice. What is in doubt is left to the next scan.
  void walk_page_tables(std::vector<Count>& counts) {
    bool has_closed_fork = false;
    for (Count& count : counts) {
      const pid_t pid = count.process.pid;
      const auto share = proportional_in(pid);
      count.share = share.value_or(count.share);
      has_closed_fork |= !share && forked_from(pid) && resident_in(pid);
    }
    if (has_closed_fork) estimate_sharing(counts);
    for (Count& count : counts) {
      const auto before = std::exchange(count.resident, resident_in(count.process.pid));
      if (!before || !count.resident) continue;
      const MemoryStatus& now = *count.resident;
      count.share.anonymous = std::min(count.share.anonymous, now.anonymous);
      count.share.shared =
          std::min(excess(count.share.shared, excess(now.shared, before->shared)), now.shared);
      count.is_in_doubt =
          now.shared > before->shared + kMiB || before->anonymous > now.anonymous + kMiB;
    }
  }

  // Page tables cannot be read after a change of user, or on some kernels. A fork is then taken to
  // share what it was first seen to have, as far as its parent had as much.
  void estimate_sharing(std::vector<Count>& counts) {
    const auto before = std::exchange(inherited_, {});
    for (Count& count : counts) {
      if (!count.resident) continue;
      const auto parent = std::ranges::find(counts, forked_from(count.process.pid),
                                            [](const Count& each) { return each.process.pid; });
      Bytes inherited =
          parent != counts.end() && parent->resident ? parent->resident->anonymous : 0;
      if (const auto known = before.find(count.process.pid);
          known != before.end() && forked_from(count.process.pid)) {
        inherited = known->second;
      }
      inherited = inherited_[count.process.pid] = std::min(inherited, count.resident->anonymous);
      count.share.anonymous = count.resident->anonymous - inherited;
      count.share.anonymous_elsewhere = inherited;
    }
  }

  // All that lowers the total is written first, so that no reader sees too much.
  void publish(BudgetTable& budget, const std::vector<Count>& counts) {
    BudgetHeader& header = budget.header();
    const std::set<pid_t> members = visible_members(budget);
    std::map<ProcessId, Bytes> held;
    for (const Count& count : counts) {
      if (count.has_slot()) {
        BudgetSlot& slot = *count.slot;
        slot.anonymous_elsewhere =
            std::max<Bytes>(slot.anonymous_elsewhere, count.anonymous_elsewhere());
        slot.shared_elsewhere = std::max<Bytes>(slot.shared_elsewhere, count.shared_elsewhere());
      } else if (!count.slot && count.resident && !members.contains(count.process.pid)) {
        held[count.process] = count.share.anonymous + count.share.shared + count.resident->tables;
      }
    }
    unmanaged_changed_ = counts_unmanaged_ && unmanaged_.publish(held, header);
    if (counts_unmanaged_) ram_files_.publish(budget);
    for (const Count& count : counts) {
      if (count.has_slot()) count.slot->shared_at_scan = count.shared();
    }
    header.machine_shared = machine_shared_memory();
    for (const Count& count : counts) {
      if (!count.has_slot()) continue;
      count.slot->anonymous_elsewhere = count.anonymous_elsewhere();
      count.slot->shared_elsewhere = count.shared_elsewhere();
      count.slot->pinned_at_scan = count.pinned;
    }
  }

  // Soon enough to see the budget fill, on 0.5% to 11% of a core.
  Duration rest_after(Duration cost) const {
    const State state = read_state();
    const bool at_work = state.is_busy || state.other_processes.busy > 0 || unmanaged_changed_;
    const Bytes room = excess(state.limit, state.held);
    const Duration until_full = std::chrono::microseconds(room / kGrowthPerMicrosecond);
    const Duration unhurried = std::max(200 * cost, kLookForChildren);
    const Duration least = std::max<Duration>(8 * cost, 10ms);
    return std::clamp(at_work ? until_full : std::max(until_full, kLookForChildren), least,
                      unhurried);
  }

  Descendants descendants_;
  UnmanagedChildren unmanaged_;
  RamFiles ram_files_;
  int retries_ = 0;
  bool counts_unmanaged_ = false;
  bool unmanaged_changed_ = false;
  std::vector<Count> walked_;
  std::map<pid_t, Bytes> inherited_;
};

}  // namespace

bool start_shared_page_scan() {
  return !shared_budget() || start_own_thread("oversub-scan", [] { SharedPageScan().run(); });
}

}  // namespace oversub::host
