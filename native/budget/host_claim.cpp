#include "budget/host_claim.h"

#include <algorithm>

#include "budget/budget_table.h"
#include "budget/host_room.h"
#include "budget/ledger.h"

namespace oversub {
namespace {

// Adds `bytes` to what the slot has yet to pin.
void announce(BudgetSlot& slot, Bytes bytes) {
  slot.claimed += bytes;
  Bytes level = slot.claimed_level, raised;
  do {
    const Bytes resident = slot.resident();
    raised = std::clamp(level, resident, resident + excess(slot.claimed, bytes)) + bytes;
  } while (!slot.claimed_level.compare_exchange_weak(level, raised));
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
  const BudgetTable* budget = shared_budget();
  if (!budget) return true;
  BudgetSlot& slot = budget->own();
  owner_ = slot.owner;
  announce(slot, bytes_);
  ledger.observe();
  if (ledger.host.shortfall(slot.still_to_pin()) > 0) {
    slot.claimed_level -= bytes_;
    slot.claimed -= bytes_;
    return false;
  }
  slot_ = &slot;
  return true;
}

HostClaim::~HostClaim() {
  if (!slot_) return;
  Ledger::instance().observe();
  // The process may have left for another budget.
  if (slot_->owner != owner_) return;
  slot_->pinned += bytes_;
  slot_->claimed -= bytes_;
}

Bytes all_claims() {
  const BudgetTable* budget = shared_budget();
  if (!budget) return 0;
  Bytes total = budget->own().all_claims();
  budget->for_each_other([&](const BudgetSlot& slot) { total += slot.all_claims(); });
  return total;
}

bool prepare_to_pin(const void* start, Bytes size, std::optional<HostClaim>& claim) {
  const auto prepare = Ledger::instance().on_host_pin.load();
  return !prepare || prepare(start, size, claim);
}

}  // namespace oversub
