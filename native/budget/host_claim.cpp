#include "budget/host_claim.h"

#include <algorithm>

#include "budget/budget_table.h"
#include "budget/host_room.h"
#include "budget/ledger.h"

namespace oversub {
namespace {

// Adds `bytes` to what the seat has yet to pin.
void announce(BudgetSeat& seat, Bytes bytes) {
  seat.claimed += bytes;
  Bytes level = seat.claimed_level, raised;
  do {
    const Bytes resident = seat.resident();
    raised = std::clamp(level, resident, resident + excess(seat.claimed, bytes)) + bytes;
  } while (!seat.claimed_level.compare_exchange_weak(level, raised));
}

}  // namespace

HostClaim::HostClaim(Bytes bytes) : bytes_(bytes) {
  is_granted_ = wait_for_host_room(bytes, [this] { return try_to_take(); });
}

// Says so first and looks afterwards, so of two that claim at once, at least one sees both.
bool HostClaim::try_to_take() {
  const Ledger& ledger = Ledger::instance();
  ledger.observe();
  if (ledger.host.room() < bytes_) return false;
  const BudgetRoster* budget = shared_budget();
  if (!budget) return true;
  BudgetSeat& seat = budget->own();
  tenant_ = seat.tenant;
  announce(seat, bytes_);
  ledger.observe();
  if (ledger.host.shortfall(seat.still_to_pin()) > 0) {
    seat.claimed_level -= bytes_;
    seat.claimed -= bytes_;
    return false;
  }
  seat_ = &seat;
  return true;
}

HostClaim::~HostClaim() {
  if (!seat_) return;
  Ledger::instance().observe();
  // The process may have left for another budget.
  if (seat_->tenant != tenant_) return;
  seat_->pinned += bytes_;
  seat_->claimed -= bytes_;
}

Bytes all_claims() {
  const BudgetRoster* budget = shared_budget();
  if (!budget) return 0;
  Bytes total = budget->own().all_claims();
  budget->for_each_other([&](const BudgetSeat& seat) { total += seat.all_claims(); });
  return total;
}

bool prepare_to_pin(const void* start, Bytes size, std::optional<HostClaim>& claim) {
  const auto prepare = Ledger::instance().on_host_pin.load();
  return !prepare || prepare(start, size, claim);
}

}  // namespace oversub
