#include "budget/other_processes.h"

#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>

#include "budget/budget_table.h"
#include "budget/fair_share.h"
#include "budget/members.h"

namespace oversub {
namespace {

// Tells what each seat holds. Shared memory that was mapped since the last census may be new, or
// may count elsewhere already; no more of it is new than the whole machine has gained.
class HeldMeter {
 public:
  explicit HeldMeter(const BudgetRoster& budget) {
    Bytes mapped = mapped_since_census(budget.own());
    has_company_ = budget.header().strangers > 0;
    budget.for_each_other([&](const BudgetSeat& seat) {
      has_company_ = true;
      mapped += mapped_since_census(seat);
    });
    if (!has_company_ || mapped < kMiB) return;
    const Bytes gained = excess(machine_shared_memory(), budget.header().machine_shared);
    new_part_ = std::min(1.0, static_cast<double>(gained) / mapped);
  }

  bool has_company() const { return has_company_; }

  Bytes held_by(const BudgetSeat& seat) const {
    if (!has_company_) return seat.resident();
    const Bytes known = std::min<Bytes>(seat.shared, seat.shared_at_census);
    const Bytes shared = excess(known, seat.shared_elsewhere) + pinned_since_census(seat) +
                         static_cast<Bytes>(new_part_ * mapped_since_census(seat));
    return excess(seat.anonymous, seat.anonymous_elsewhere) + std::min<Bytes>(shared, seat.shared) +
           seat.unshared;
  }

  // The seat's own figure may be older than the census that found its pages gone, as after an exec.
  Bytes movable_held_by(const BudgetSeat& seat) const {
    return std::min<Bytes>(seat.movable_held, held_by(seat));
  }

 private:
  static Bytes mapped_since_census(const BudgetSeat& seat) {
    return excess(seat.shared, seat.shared_at_census);
  }

  // The kernel calls it shared, but it is surely new.
  static Bytes pinned_since_census(const BudgetSeat& seat) {
    return excess(seat.all_claims(), seat.pinned_at_census);
  }

  bool has_company_;
  double new_part_ = 1;
};

// Of two that wait for room, the first is served first, so that they do not both give up.
bool waits_behind(const BudgetSeat& seat, const BudgetSeat& own) {
  const Instant ours = own.waiting_since;
  return ours != Instant{} && seat.waiting_since.load() > ours;
}

template <class Visit>
void for_each_member(Visit visit) {
  const BudgetRoster* budget = shared_budget();
  if (!budget) return;
  const HeldMeter meter(*budget);
  for (const BudgetSeat& seat : budget->seats()) {
    if (seat.tenant == 0) continue;
    visit(Member{seat.pid, meter.held_by(seat) + seat.host_charged + seat.cached,
                 seat.spill_charged, &seat == &budget->own(), true});
  }
  const BudgetHeader& header = budget->header();
  if (const pid_t pid = header.largest_stranger) {
    visit(Member{pid, header.largest_stranger_holds, 0, pid == getpid(), false});
  }
}

}  // namespace

Company survey_company() {
  const BudgetRoster& budget = *shared_budget();
  const HeldMeter meter(budget);
  Company all{.exists = meter.has_company(), .own_held = meter.held_by(budget.own())};
  if (!all.exists) return all;

  const Instant now = Clock::now();
  const BudgetHeader& header = budget.header();
  all.held = excess(header.strangers, budget.has_seat() ? 0 : all.own_held);
  all.blame = budget.has_seat() ? header.stranger_blame.load() : 0;
  all.helpers = header.strangers > 0;
  all.is_ending = now < header.ending_stranger_until.load();
  budget.for_each_other([&](const BudgetSeat& seat) {
    // Read first, so that pages which arrive meanwhile are not missed.
    all.still_to_pin += seat.still_to_pin();
    const Bytes held = meter.held_by(seat);
    ++all.members;
    all.held += held;
    all.swapped += std::min<Bytes>(seat.swapped, held);
    all.chunks += seat.host_charged;
    all.managed += seat.managed;
    all.cached += seat.cached;
    all.spill += seat.spill_charged;
    if (!seat.is_responsive(now)) return;
    const Bytes movable_held = meter.movable_held_by(seat);
    all.busy += seat.is_busy;
    all.helpers += seat.is_busy && seat.host_charged == 0;
    all.streaming += seat.is_streaming;
    all.movable += movable_held + seat.movable_rest;
    all.movable_held += movable_held;
    all.coming += seat.coming;
    all.behind += seat.behind;
    if (!waits_behind(seat, budget.own())) all.wanted += seat.wanted;
    all.blame = std::max<Bytes>(all.blame, seat.blame);
    all.is_ending |= seat.is_ending;
    all.progress += seat.progress;
  });
  return all;
}

Bytes due_to_company(const Company& all, Bytes total, Bytes own_fixed, bool as_busy) {
  const Bytes fixed = excess(all.total(), all.movable) + all.wanted + all.still_to_pin;
  if (all.members == 0) return fixed;
  const Bytes pool = excess(total, own_fixed + fixed);
  const Instant now = Clock::now();
  const HeldMeter meter(*shared_budget());
  const Bytes ours = fair_share(pool, as_busy, all.members, [&](auto visit) {
    shared_budget()->for_each_other([&](const BudgetSeat& seat) {
      if (!seat.is_responsive(now)) return;
      visit(meter.movable_held_by(seat) + seat.movable_rest + seat.hunger, seat.is_busy.load());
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
  const BudgetRoster* budget = shared_budget();
  return budget ? budget->path() : none;
}

}  // namespace oversub
