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

Bytes resident_or_charged(const BudgetSeat& seat) { return seat.resident() + seat.managed; }

void expect(Perishable& level, Bytes bytes) {
  BudgetRoster* budget = shared_budget();
  if (!budget) return;
  if (bytes > 0) read_state();
  level.set(bytes > 0 ? resident_or_charged(budget->own()) + bytes : 0, 500ms);
}

void tell_use(BudgetSeat& seat, const Footprint& footprint, const State& state) {
  Ledger& ledger = Ledger::instance();
  seat.anonymous = footprint.anonymous;
  seat.swapped = footprint.swapped;
  seat.shared = footprint.shared;
  seat.unshared = footprint.held - footprint.anonymous - footprint.shared;
  seat.cached = state.cached - state.cached_by_others;
  seat.managed = ledger.host_managed.load();
  ledger.host.publish();
  ledger.spill.publish();
}

void tell_needs(BudgetSeat& seat, const State& state, Instant now) {
  const Ledger& ledger = Ledger::instance();
  const Bytes waiting_for = excess(state.slack, usual_slack());
  if ((waiting_for > 0) != (seat.waiting_since.load() != Instant{})) {
    seat.waiting_since = waiting_for > 0 ? now : Instant{};
  }
  seat.wanted = waiting_for + excess(g_with_growth.at(now), resident_or_charged(seat));
  seat.coming = excess(g_with_arrays.at(now), resident_or_charged(seat));
  const Bytes elsewhere =
      excess(Arrays::instance().in_files, state.in_files_of_others + seat.cached) +
      excess(ledger.host_overflow + ledger.host_managed, state.chunks);
  seat.hunger = ledger.is_busy() ? seat.coming + elsewhere : 0;
  seat.is_streaming = ledger.is_busy() && state.has_files;
}

void tell_offer(BudgetSeat& seat, const State& state, Instant now) {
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
  seat.movable_held = held;
  seat.movable_rest = chunks + (evictor.can_evict ? excess(seat.cached, kept) : 0);
  seat.behind = std::min(held, excess(state.held, plan.keep_share)) +
                (evictor.can_evict ? excess(state.cached, plan.window + plan.lead / 2) : 0);
  seat.progress =
      evictor.progress + (ledger.host_cpu_mapped > 0 ? now.time_since_epoch().count() : 0);
}

// Workers and compilers grow faster than the pager can spill, and neither what they copy after a
// fork nor a program without oversub is seen at once.
Bytes room_for_helpers(const Company& company, const State& state) {
  constexpr Bytes kForEach = 48 * kMiB;
  if (state.chunks == 0 || Ledger::instance().spill.room() < state.limit / 16) return 0;
  return std::min(company.helpers * kForEach, state.limit / 16);
}

}  // namespace

void exchange_with_company(const Footprint& footprint, State& state) {
  BudgetRoster* budget = shared_budget();
  state.held = footprint.held;
  if (!budget) return;
  Ledger& ledger = Ledger::instance();
  BudgetSeat& seat = budget->own();
  const Instant now = Clock::now();
  tell_use(seat, footprint, state);
  // To move pages that a fork shares frees nothing, so they are not the first to go.
  seat.is_busy = state.is_busy =
      ledger.is_busy() || seat.anonymous_elsewhere > footprint.anonymous / 4;
  tell_needs(seat, state, now);

  const Bytes claims = all_claims();
  const Company company = survey_company();
  state.others = company.held + company.chunks;
  state.held = company.own_held + state.others;
  state.swapped = std::min(footprint.swapped, company.own_held) + company.swapped;

  Account::Others others{.charged = company.chunks,
                         .observed = company.held + company.cached,
                         .still_to_pin = company.still_to_pin,
                         .claims = claims};
  if (company.exists) {
    const Bytes own = company.own_held + state.chunks + seat.cached;
    const Bytes fixed = excess(own, seat.movable_held + seat.movable_rest);
    state.due = due_to_company(company, usable_part(state), fixed, state.is_busy);
    // The pager goes closer to the limit than arrays do.
    const Bytes for_pagers = excess(state.limit, state.slack + state.slack / 4);
    others.due = due_to_company(company, for_pagers, fixed, state.is_busy);
    others.due_if_busy =
        state.is_busy ? others.due : due_to_company(company, for_pagers, fixed, true);
    others.due += room_for_helpers(company, state);
    state.promised = excess(others.due, company.total());
  }
  // In this process's plan a cache that a fork shares is its own, since it must unmap it.
  const Bytes common_cache = std::min(state.cached_by_others, company.cached);
  state.company = company;
  state.company.cached -= common_cache;
  state.due = excess(state.due, common_cache);
  ledger.host.set_withheld(seat.still_to_pin());
  ledger.host.set_others(others);
  ledger.spill.set_others({.charged = company.spill});
  tell_offer(seat, state, now);
  seat.seen_at = now;
}

void expect_arrays(Bytes bytes) { expect(g_with_arrays, bytes); }

void expect_growth(Bytes bytes) { expect(g_with_growth, bytes); }

void report_rung(bool pager_can_give, Bytes blame, bool is_ending) {
  g_pager_can_give = pager_can_give;
  if (BudgetRoster* budget = shared_budget()) {
    budget->own().blame = blame;
    budget->own().is_ending = is_ending;
  }
}

void report_immovable(Bytes held) { g_immovable.set(held, 5s); }

void forget_standing_after_fork() {
  for (Perishable* figure : {&g_with_arrays, &g_with_growth, &g_immovable}) figure->set(0, {});
}

}  // namespace oversub::host
