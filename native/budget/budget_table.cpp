#include "budget/budget_table.h"

#include <cstdlib>
#include <thread>

#include "base/notice.h"
#include "budget/ledger.h"

namespace oversub {
namespace {

constinit std::atomic<BudgetRoster*> g_budget{nullptr};

void tell_of_no_seat() {
  alert(
      "this process cannot take a place in its budget, which is for up to 1024 processes of one "
      "user; its RAM counts, but not what it spills, and it cannot be asked for room");
}

}  // namespace

BudgetRoster* shared_budget() { return g_budget; }

bool join_budget(BudgetRoster& budget, bool even_unseated) {
  if (!budget.take_seat([](BudgetSeat&) {})) {
    if (!even_unseated) return false;
    tell_of_no_seat();
  }
  [[maybe_unused]] static const int registered =
      std::atexit([] { g_budget.load()->remove_if_last(); });
  BudgetRoster* before = g_budget.exchange(&budget);
  Ledger::instance().host.publish();
  Ledger::instance().spill.publish();
  // It may have been counted as a stranger.
  std::atomic<Bytes>& strangers = budget.header().strangers;
  strangers = excess(strangers, Ledger::instance().host.observed());
  if (budget.seats().size() > 1) budget.header().census.notify();
  if (before) {
    before->leave();
    before->header().watchdogs.notify();
    before->header().census.notify();
  }
  return true;
}

void leave_seat_to_parent(Bytes inherited) {
  BudgetRoster* budget = g_budget;
  if (!budget) return;
  budget->after_fork();
  if (budget->is_private()) budget->header().strangers = 0;
  budget->own().anonymous_elsewhere = inherited;
}

void take_seat_after_fork() {
  BudgetRoster* budget = g_budget;
  if (!budget) return;
  const Bytes inherited = budget->own().anonymous_elsewhere;
  if (!budget->take_seat([&](BudgetSeat& seat) { seat.anonymous_elsewhere = inherited; })) {
    tell_of_no_seat();
  }
  budget->header().census.notify();
}

void wake_watchdogs() {
  if (BudgetRoster* budget = g_budget) budget->header().watchdogs.notify();
}

void refresh_company() {
  BudgetRoster* budget = g_budget;
  const Instant start = Clock::now();
  const auto awaits_any = [&] {
    bool any = false;
    budget->for_each_other([&](const BudgetSeat& seat) {
      any |= seat.is_responsive(start) && seat.seen_at.load() < start - 1ms;
    });
    return any;
  };
  if (!budget || budget->seats().size() < 2) return;
  budget->sweep(true);
  if (awaits_any()) wake_watchdogs();
  while (awaits_any() && since(start) < 20ms) std::this_thread::sleep_for(100us);
}

}  // namespace oversub
