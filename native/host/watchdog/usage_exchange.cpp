#include "host/watchdog/usage_exchange.h"

#include "budget/budget_table.h"
#include "budget/ledger.h"
#include "host/arrays/arrays.h"
#include "host/arrays/evictor.h"
#include "host/watchdog/gauge.h"

namespace oversub::host {
namespace {

// A figure that is 0 once it is old.
class Perishable {
 public:
  void set(Bytes bytes, Duration life) {
    bytes_ = bytes;
    until_ = Clock::now() + life;
  }
  Bytes at(Instant now) const { return now < until_.load() ? bytes_.load() : 0; }

 private:
  std::atomic<Bytes> bytes_{0};
  std::atomic<Instant> until_{};
};

// What the process will hold, so that it is not counted twice as it comes true.
constinit Perishable g_with_arrays, g_with_growth;
constinit Perishable g_immovable;
constinit std::atomic<bool> g_pager_can_give{false};

Bytes resident_or_charged(const BudgetSlot& slot) { return slot.resident() + slot.managed; }

void expect(Perishable& level, Bytes bytes) {
  BudgetTable* budget = shared_budget();
  if (!budget) return;
  if (bytes > 0) read_state();
  level.set(bytes > 0 ? resident_or_charged(budget->own()) + bytes : 0, 500ms);
}

void tell_use(BudgetSlot& slot, const Footprint& footprint, const State& state) {
  Ledger& ledger = Ledger::instance();
  slot.anonymous = footprint.anonymous;
  slot.swapped = footprint.swapped;
  slot.shared = footprint.shared;
  slot.unshared = footprint.held - footprint.anonymous - footprint.shared;
  slot.cached = state.cached - state.cached_by_others;
  slot.managed = ledger.host_managed.load();
  slot.charged_to_cgroup = ledger.host_charged_to_cgroup();
  ledger.host.publish();
  ledger.spill.publish();
}

void tell_needs(BudgetSlot& slot, const State& state, Instant now) {
  const Ledger& ledger = Ledger::instance();
  const Bytes waiting_for = excess(state.slack, usual_slack());
  if ((waiting_for > 0) != (slot.waiting_since.load() != Instant{})) {
    slot.waiting_since = waiting_for > 0 ? now : Instant{};
  }
  slot.wanted = waiting_for + excess(g_with_growth.at(now), resident_or_charged(slot));
  slot.coming = excess(g_with_arrays.at(now), resident_or_charged(slot));
  const Bytes elsewhere =
      excess(Arrays::instance().in_files, state.in_files_of_others + slot.cached) +
      excess(ledger.host_overflow + ledger.host_managed, state.chunks);
  slot.could_use = ledger.is_busy() ? slot.coming + elsewhere : 0;
  slot.is_streaming = ledger.is_busy() && state.has_files;
}

void tell_offer(BudgetSlot& slot, const State& state, Instant now) {
  const Ledger& ledger = Ledger::instance();
  const Arrays& arrays = Arrays::instance();
  const EvictorStatus evictor = evictor_status();
  const Plan plan = plan_for(state);
  const Bytes held = std::min(excess(state.own_held(), g_immovable.at(now)),
                              std::min<Bytes>(arrays.ordinary, ledger.spill.room()) +
                                  (arrays.any_private ? arrays.in_files.load() : 0));
  const Bytes with_no_disk =
      excess(ledger.host_overflow, ledger.spill.charged() + ledger.spill.room());
  const Bytes chunks =
      g_pager_can_give ? excess(state.chunks, ledger.host_managed + with_no_disk) : 0;
  const Bytes kept = state.is_busy ? plan.least_window + plan.lead : 0;
  slot.movable_held = held;
  slot.movable_rest = chunks + (evictor.can_evict ? excess(slot.cached, kept) : 0);
  slot.behind = std::min(held, excess(state.held, plan.keep_share)) +
                (evictor.can_evict ? excess(state.cached, plan.window + plan.lead / 2) : 0);
  slot.progress =
      evictor.progress + (ledger.host_cpu_mapped > 0 ? now.time_since_epoch().count() : 0);
}

// Workers and compilers grow faster than the pager can spill, and neither what they copy after a
// fork nor a program without oversub is seen at once.
Bytes room_for_helpers(const OtherProcesses& other_processes, const State& state) {
  constexpr Bytes kForEach = 48 * kMiB;
  if (state.chunks == 0 || Ledger::instance().spill.room() < state.limit / 16) return 0;
  return std::min(other_processes.helpers * kForEach, state.limit / 16);
}

}  // namespace

void exchange_usage(const Footprint& footprint, State& state) {
  BudgetTable* budget = shared_budget();
  state.held = footprint.held;
  if (!budget) return;
  Ledger& ledger = Ledger::instance();
  BudgetSlot& slot = budget->own();
  const Instant now = Clock::now();
  tell_use(slot, footprint, state);
  // To move pages that a fork shares frees nothing, so they are not the first to go.
  slot.is_busy = state.is_busy =
      ledger.is_busy() || slot.anonymous_elsewhere > footprint.anonymous / 4;
  tell_needs(slot, state, now);

  const Bytes claims = all_claims();
  const OtherProcesses other_processes = survey_others();
  state.others = other_processes.held + other_processes.chunks;
  state.held = other_processes.own_held + state.others;
  state.swapped = std::min(footprint.swapped, other_processes.own_held) + other_processes.swapped;

  Account::Others others{.charged = other_processes.chunks,
                         .observed = other_processes.held + other_processes.cached,
                         .still_to_pin = other_processes.still_to_pin,
                         .claims = claims};
  if (other_processes.exists) {
    const Bytes own = other_processes.own_held + state.chunks + slot.cached;
    const Bytes fixed = excess(own, slot.movable_held + slot.movable_rest);
    const Bytes granted = state.granted_window + other_processes.granted_windows;
    state.due =
        other_processes.granted_windows +
        due_to_others(other_processes, excess(usable_part(state), granted), fixed, state.is_busy);
    // The pager goes closer to the limit than arrays do.
    const Bytes for_pagers = excess(state.limit, state.slack + state.slack / 4);
    others.due = due_to_others(other_processes, for_pagers, fixed, state.is_busy);
    others.due_if_busy =
        state.is_busy ? others.due : due_to_others(other_processes, for_pagers, fixed, true);
    others.due += room_for_helpers(other_processes, state);
    state.promised = excess(others.due, other_processes.total());
  }
  // In this process's plan a cache that a fork shares is its own, since it must unmap it.
  const Bytes common_cache = std::min(state.cached_by_others, other_processes.cached);
  state.other_processes = other_processes;
  state.other_processes.cached -= common_cache;
  state.due = excess(state.due, common_cache);
  ledger.host.set_withheld(slot.still_to_pin());
  ledger.host.set_others(others);
  ledger.spill.set_others({.charged = other_processes.spill});
  tell_offer(slot, state, now);
  state.movable_held = slot.movable_held;
  slot.seen_at = now;
}

void expect_arrays(Bytes bytes) { expect(g_with_arrays, bytes); }

void expect_growth(Bytes bytes) { expect(g_with_growth, bytes); }

void report_escalation(bool pager_can_give, Bytes blame, bool is_ending) {
  g_pager_can_give = pager_can_give;
  if (BudgetTable* budget = shared_budget()) {
    budget->own().blame = blame;
    budget->own().is_ending = is_ending;
  }
}

void report_immovable(Bytes held) { g_immovable.set(held, 5s); }

void forget_usage_after_fork() {
  for (Perishable* figure : {&g_with_arrays, &g_with_growth, &g_immovable}) figure->set(0, {});
}

}  // namespace oversub::host
