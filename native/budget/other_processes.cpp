#include "budget/other_processes.h"

#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>

#include "budget/budget_table.h"
#include "budget/fair_share.h"
#include "budget/members.h"

namespace oversub {
namespace {

// Tells what each slot holds. Shared memory that was mapped since the last scan may be new, or
// may count elsewhere already; no more of it is new than the whole machine has gained. What the
// machine has lost may be files that were deleted since.
class HeldMeter {
 public:
  explicit HeldMeter(const BudgetTable& budget) {
    Bytes mapped = mapped_since_scan(budget.own());
    has_others_ = budget.header().unmanaged > 0;
    budget.for_each_other([&](const BudgetSlot& slot) {
      has_others_ = true;
      mapped += mapped_since_scan(slot);
    });
    const bool has_files = budget.header().in_ram_files > 0;
    needs_scan_ = has_others_ || has_files;
    if (!has_files && (!has_others_ || mapped < kMiB)) return;
    const Bytes before = budget.header().machine_shared, now = machine_shared_memory();
    lost_ = excess(before, now);
    if (mapped >= kMiB)
      new_part_ = std::min(1.0, static_cast<double>(excess(now, before)) / mapped);
  }

  bool has_others() const { return has_others_; }

  Bytes held_by(const BudgetSlot& slot) const {
    if (!needs_scan_) return slot.resident();
    const Bytes known = std::min<Bytes>(slot.shared, slot.shared_at_scan);
    const Bytes shared = excess(known, slot.shared_elsewhere) + pinned_since_scan(slot) +
                         static_cast<Bytes>(new_part_ * mapped_since_scan(slot));
    return excess(slot.anonymous, slot.anonymous_elsewhere) + std::min<Bytes>(shared, slot.shared) +
           slot.unshared + excess(slot.unmapped, lost_);
  }

  // The slot's own figure may be older than the scan that found its pages gone, as after an exec.
  Bytes movable_held_by(const BudgetSlot& slot) const {
    return std::min<Bytes>(slot.movable_held, held_by(slot));
  }

 private:
  static Bytes mapped_since_scan(const BudgetSlot& slot) {
    return excess(slot.shared, slot.shared_at_scan);
  }

  // The kernel calls it shared, but it is surely new.
  static Bytes pinned_since_scan(const BudgetSlot& slot) {
    return excess(slot.all_claims(), slot.pinned_at_scan);
  }

  bool has_others_, needs_scan_;
  Bytes lost_ = 0;
  double new_part_ = 1;
};

// Of two that wait for room, the first is served first, so that they do not both give up.
bool waits_behind(const BudgetSlot& slot, const BudgetSlot& own) {
  const Instant ours = own.waiting_since;
  return ours != Instant{} && slot.waiting_since.load() > ours;
}

template <class Visit>
void for_each_member(Visit visit) {
  const BudgetTable* budget = shared_budget();
  if (!budget) return;
  const HeldMeter meter(*budget);
  for (const BudgetSlot& slot : budget->slots()) {
    if (slot.owner == 0) continue;
    visit(Member{slot.pid, meter.held_by(slot) + slot.host_charged + slot.cached,
                 slot.spill_charged, &slot == &budget->own(), true});
  }
  const BudgetHeader& header = budget->header();
  if (const pid_t pid = header.largest_unmanaged) {
    visit(Member{pid, header.largest_unmanaged_holds, 0, pid == getpid(), false});
  }
}

}  // namespace

OtherProcesses survey_others() {
  const BudgetTable& budget = *shared_budget();
  const HeldMeter meter(budget);
  OtherProcesses all{.exists = meter.has_others(), .own_held = meter.held_by(budget.own())};
  if (!all.exists) return all;

  const Instant now = Clock::now();
  const BudgetHeader& header = budget.header();
  all.held = excess(header.unmanaged, budget.has_slot() ? 0 : all.own_held);
  all.blame = budget.has_slot() ? header.unmanaged_blame.load() : 0;
  all.helpers = header.unmanaged > 0;
  all.is_ending = now < header.ending_unmanaged_until.load();
  budget.for_each_other([&](const BudgetSlot& slot) {
    // Read first, so that pages which arrive meanwhile are not missed.
    all.still_to_pin += slot.still_to_pin();
    const Bytes held = meter.held_by(slot);
    ++all.members;
    all.held += held;
    all.swapped += std::min<Bytes>(slot.swapped, held);
    all.chunks += slot.host_charged;
    all.charged_to_cgroup += slot.charged_to_cgroup;
    all.cached += slot.cached;
    all.spill += slot.spill_charged;
    if (!slot.is_responsive(now)) return void(all.cached_by_stopped += slot.cached);
    const Bytes movable_held = meter.movable_held_by(slot);
    all.busy += slot.is_busy;
    all.helpers += slot.is_busy && slot.host_charged == 0;
    all.streaming += slot.is_streaming;
    all.movable += movable_held + slot.movable_rest;
    all.movable_held += movable_held;
    all.coming += slot.coming;
    all.behind += slot.behind;
    if (!waits_behind(slot, budget.own())) all.wanted += slot.wanted;
    all.granted_windows += slot.window_granted;
    all.blame = std::max<Bytes>(all.blame, slot.blame);
    all.is_ending |= slot.is_ending;
    all.progress += slot.progress;
  });
  return all;
}

Bytes due_to_others(const OtherProcesses& all, Bytes total, Bytes own_fixed, bool as_busy) {
  const Bytes fixed = excess(all.total(), all.movable) + all.wanted + all.still_to_pin;
  if (all.members == 0) return fixed;
  const Bytes pool = excess(total, own_fixed + fixed);
  const Instant now = Clock::now();
  const HeldMeter meter(*shared_budget());
  const Bytes ours = fair_share(pool, as_busy, all.members, [&](auto visit) {
    shared_budget()->for_each_other([&](const BudgetSlot& slot) {
      if (!slot.is_responsive(now)) return;
      visit(meter.movable_held_by(slot) + slot.movable_rest + slot.could_use, slot.is_busy.load());
    });
  });
  return fixed + pool - ours;
}

Bytes machine_shared_memory() {
  struct sysinfo machine;
  return sysinfo(&machine) == 0 ? Bytes{machine.sharedram} * machine.mem_unit : 0;
}

std::vector<Member> budget_members() {
  std::vector<Member> members;
  for_each_member([&](const Member& member) { members.push_back(member); });
  std::ranges::sort(members, std::greater{}, &Member::host);
  return members;
}

Member largest_other_member() {
  Member largest{};
  for_each_member([&](const Member& member) {
    if (!member.is_self && member.host > largest.host) largest = member;
  });
  return largest;
}

const std::string& budget_path() {
  static const std::string& none = *new std::string;
  const BudgetTable* budget = shared_budget();
  return budget ? budget->path() : none;
}

}  // namespace oversub
