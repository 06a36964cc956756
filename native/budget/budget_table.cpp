#include "budget/budget_table.h"

#include <cstdlib>
#include <thread>

#include "base/notice.h"
#include "budget/ledger.h"

namespace oversub {
namespace {

constinit std::atomic<BudgetTable*> g_budget{nullptr};

void tell_of_no_slot() {
  alert(
      "this process cannot take a place in its budget, which is for up to 1024 processes of one "
      "user; its RAM counts, but not what it spills, and it cannot be asked for room");
}

}  // namespace

BudgetTable* shared_budget() { return g_budget; }

bool join_budget(BudgetTable& budget, bool even_without_slot) {
  if (!budget.take_slot([](BudgetSlot&) {})) {
    if (!even_without_slot) return false;
    tell_of_no_slot();
  }
  [[maybe_unused]] static const int registered =
      std::atexit([] { g_budget.load()->remove_if_last(); });
  BudgetTable* before = g_budget.exchange(&budget);
  Ledger::instance().host.publish();
  Ledger::instance().spill.publish();
  // It may have been counted as an unmanaged child.
  std::atomic<Bytes>& unmanaged = budget.header().unmanaged;
  unmanaged = excess(unmanaged, Ledger::instance().host.observed());
  if (budget.slots().size() > 1) budget.header().scan.notify();
  if (before) {
    before->leave();
    before->header().watchdogs.notify();
    before->header().scan.notify();
  }
  return true;
}

void leave_slot_to_parent(Bytes inherited) {
  BudgetTable* budget = g_budget;
  if (!budget) return;
  budget->after_fork();
  if (budget->is_private()) budget->header().unmanaged = 0;
  budget->own().anonymous_elsewhere = inherited;
}

void take_slot_after_fork() {
  BudgetTable* budget = g_budget;
  if (!budget) return;
  const Bytes inherited = budget->own().anonymous_elsewhere;
  if (!budget->take_slot([&](BudgetSlot& slot) { slot.anonymous_elsewhere = inherited; })) {
    tell_of_no_slot();
  }
  budget->header().scan.notify();
}

void wake_watchdogs() {
  if (BudgetTable* budget = g_budget) budget->header().watchdogs.notify();
}

void refresh_others() {
  BudgetTable* budget = g_budget;
  const Instant start = Clock::now();
  const auto awaits_any = [&] {
    bool any = false;
    budget->for_each_other([&](const BudgetSlot& slot) {
      any |= slot.is_responsive(start) && slot.seen_at.load() < start - 1ms;
    });
    return any;
  };
  if (!budget || budget->slots().size() < 2) return;
  budget->sweep(true);
  if (awaits_any()) wake_watchdogs();
  while (awaits_any() && since(start) < 20ms) std::this_thread::sleep_for(100us);
}

}  // namespace oversub
