#include "budget/ledger.h"

#include <thread>

#include "budget/budget_table.h"

namespace oversub {
namespace {

constexpr auto kIdleAfter = 2s;
constexpr int kAttemptsToCharge = 4;

BudgetTable* budget_of(Account::Shares shares) {
  return shares == Account::Shares::kNothing ? nullptr : shared_budget();
}

std::atomic<Bytes>& charged_in(BudgetSlot& slot, Account::Shares shares) {
  return shares == Account::Shares::kHost ? slot.host_charged : slot.spill_charged;
}

std::atomic<Bytes>& peak_in(BudgetHeader& header, Account::Shares shares) {
  return shares == Account::Shares::kHost ? header.host_peak : header.spill_peak;
}

constinit Ledger g_ledger;

}  // namespace

// Each process adds to its own slot and then reads the others', so of two that charge at once, at
// least one sees both.
bool Account::charge(Bytes bytes) {
  for (int attempt = 0; attempt < kAttemptsToCharge; ++attempt) {
    if (!add_if_room(bytes)) {
      if (attempt > 0 || others() == 0 || !budget_of(shares_)) return false;
      budget_of(shares_)->sweep(true);
    } else if (Overseer* overseer = overseer_; overseer && !overseer->approve(own())) {
      refund(bytes);
      return false;
    } else if (is_kept_beside_others()) {
      note_peaks();
      return true;
    } else {
      refund(bytes);
      // Both may have backed off. The clock's last digits decide who tries again first.
      std::this_thread::sleep_for(Clock::now().time_since_epoch() % 251 * 1000);
    }
    recount_others();
  }
  return false;
}

bool Account::add_if_room(Bytes bytes) {
  const Bytes rest = observed() + yielding_ + left_to_others() + withheld_;
  Bytes before = charged_;
  do {
    if (bytes > excess(limit(), before + rest)) return false;
  } while (!charged_.compare_exchange_weak(before, before + bytes));
  publish();
  return true;
}

void Account::recount_others() {
  const BudgetTable* budget = budget_of(shares_);
  if (!budget) return;
  Bytes total = 0;
  budget->for_each_other([&](BudgetSlot& slot) { total += charged_in(slot, shares_); });
  others_charged_ = total;
  if (shares_ == Shares::kHost) new_claims_ = excess(all_claims(), known_claims_);
}

bool Account::is_kept_beside_others() {
  if (!budget_of(shares_)) return true;
  recount_others();
  const Bytes claimed = others_to_pin_ + new_claims_ + withheld_;
  return others_charged_ + claimed == 0 || used() + claimed <= limit();
}

void Account::refund(Bytes bytes) {
  charged_ -= bytes;
  if (Overseer* overseer = overseer_) overseer->note(own());
  publish();
}

void Account::publish() {
  const BudgetTable* budget = budget_of(shares_);
  if (!budget) return;
  std::atomic<Bytes>& shared = charged_in(budget->own(), shares_);
  // Again if another thread has charged meanwhile, since ours may be the later store.
  for (Bytes now; (now = charged_) != shared;) shared = now;
}

void Account::start_over() { charged_ = peak_charged_ = own_peak_ = 0; }

void Account::set_observed(Bytes bytes, Bytes yielding) {
  yielding_ = yielding;
  observed_ = bytes;
  note_peaks();
}

void Account::set_others(const Others& others) {
  others_to_pin_ = others.still_to_pin;
  others_charged_ = others.charged;
  others_observed_ = others.observed;
  due_ = others.due;
  due_if_busy_ = others.due_if_busy;
  known_claims_ = others.claims;
  new_claims_ = 0;
}

void Account::note_peaks() {
  raise_to(peak_charged_, charged());
  raise_to(own_peak_, own());
  const BudgetTable* budget = budget_of(shares_);
  raise_to(budget ? peak_in(budget->header(), shares_) : peak_used_, used());
}

Bytes Account::peak_used() const {
  const BudgetTable* budget = budget_of(shares_);
  return std::max(used(), (budget ? peak_in(budget->header(), shares_) : peak_used_).load());
}

bool Ledger::is_busy() const { return since(busy_at) < kIdleAfter; }

Ledger& Ledger::instance() { return g_ledger; }

}  // namespace oversub
