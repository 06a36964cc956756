#include "budget/gpu_share.h"

#include <utility>

#include "budget/budget_table.h"
#include "budget/fair_share.h"
#include "budget/gpu_table.h"
#include "budget/members.h"

namespace oversub {
namespace {

constexpr Duration kGpuIdleAfter = 2s;
// A process that gives nothing for this long is not counted on.
constexpr Duration kStuckAfter = 2s;
// What the others' drivers allocate out of our sight.
constexpr Bytes kHeadroomWhenShared = 256 * kMiB;

std::uint64_t budget_identity() { return std::hash<std::string>()(budget_path()); }

// The other processes of our budget, or all that are on the card.
class OtherGpuUsers {
 public:
  enum Scope { kOfBudget, kOnCard };

  OtherGpuUsers(const GpuTable& table, Scope scope) : table_(table), scope_(scope) {
    for_each([&](const GpuSlot& slot) {
      ++count;
      held += slot.held;
      fixed_ += fixed_in(slot);
    });
  }

  // Our part of `pool`, if `own_fixed` of ours cannot move.
  Bytes share(Bytes pool, Bytes own_fixed, bool is_busy) const {
    if (count == 0) return pool;
    const Bytes movable =
        fair_share(excess(pool, own_fixed + fixed_), is_busy, count, [&](auto visit) {
          for_each([&](const GpuSlot& slot) {
            if (!slot.is_responsive(now_)) return;
            const Bytes demand = scope_ == kOfBudget ? slot.demand : slot.demand_on_card;
            visit(excess(demand, slot.fixed), slot.is_busy.load());
          });
        });
    return std::min(own_fixed + movable, pool);
  }

  int count = 0;
  Bytes held = 0;

 private:
  Bytes fixed_in(const GpuSlot& slot) const {
    return slot.is_responsive(now_) ? std::min<Bytes>(slot.fixed, slot.held) : slot.held.load();
  }

  template <class Visit>
  void for_each(Visit visit) const {
    table_.for_each_other([&](const GpuSlot& slot) {
      if (scope_ == kOnCard || slot.budget == table_.own().budget) visit(slot);
    });
  }

  const GpuTable& table_;
  const Scope scope_;
  const Instant now_ = Clock::now();
  Bytes fixed_ = 0;
};

template <class Value>
bool replace(std::atomic<Value>& field, Value value) {
  return field.exchange(value) != value;
}

}  // namespace

GpuShare::GpuShare(std::string_view uuid, Account& account)
    : table_(GpuTable::of(uuid)), account_(account) {
  if (table_) account_.set_overseer(this);
}

GpuShare::~GpuShare() {
  if (!table_) return;
  account_.set_overseer(nullptr);
  GpuSlot& slot = table_->own();
  slot.held = slot.fixed = slot.demand = slot.demand_on_card = 0;
  ++table_->header().changes;
}

std::optional<Bytes> GpuShare::agreed_budget(Bytes total) {
  BudgetTable* budget = shared_budget();
  const AskedSize asked{budget ? budget->header().asked(BudgetKind::kDevice).load() : 0};
  return asked ? std::optional(asked.of(total)) : std::nullopt;
}

// Posted first and checked afterwards, so that of two that charge at once, one sees both.
bool GpuShare::approve(Bytes held) {
  note(held);
  if (table_->slots().size() < 2) return true;
  if (held + OtherGpuUsers(*table_, OtherGpuUsers::kOfBudget).held <= budget_) return true;
  was_refused_ = true;
  return false;
}

void GpuShare::note(Bytes held) {
  const Bytes before = table_->own().held.exchange(held);
  if (before == held) return;
  GpuHeader& header = table_->header();
  header.unused = excess(header.unused + before, held);
  ++header.changes;
}

bool GpuShare::is_busy(const Load& load) {
  if (load.is_waiting || load.calls != seen_.calls || load.allocated != seen_.allocated) {
    busy_at_ = Clock::now();
    Ledger::instance().note_busy();
  }
  seen_ = load;
  return since(busy_at_) < kGpuIdleAfter;
}

bool GpuShare::is_out_of_date(const Load& load) {
  const bool busy = is_busy(load);
  if (!table_ || table_->slots().size() < 2 || Clock::now() < quiet_until_) return false;
  const GpuSlot& slot = table_->own();
  return table_->header().changes != changes_ || was_refused_ || busy != slot.is_busy ||
         load.allocated + account_.observed() != slot.demand;
}

bool GpuShare::divide(const Card& card, const Load& load) {
  const bool busy = is_busy(load);
  if (!table_) {
    const Bytes headroom = card.headroom.value_or(automatic_headroom(card.total, card.reach));
    account_.set_limit(std::min(card.budget, excess(card.reach, headroom)));
    return account_.limit() >= card.budget;
  }
  GpuHeader& header = table_->header();
  keep_limit_for(2ms);
  changes_ = header.changes;
  was_refused_ = false;
  budget_ = card.budget;
  table_->own().budget = budget_identity();
  table_->sweep(true);

  const OtherGpuUsers of_budget(*table_, OtherGpuUsers::kOfBudget),
      on_card(*table_, OtherGpuUsers::kOnCard);
  const Bytes least_headroom =
      on_card.count > 0 ? std::min(kHeadroomWhenShared, card.total / 8) : 0;
  const Bytes reach_of_all = std::min(card.reach + on_card.held, card.total);
  const Bytes headroom = card.headroom.value_or(automatic_headroom(card.total, reach_of_all));
  const Bytes kept_free = std::max(headroom, least_headroom) + table_->wanted_for_contexts();
  const Bytes on_offer = excess(reach_of_all, kept_free);
  const Bytes fixed = account_.observed() + load.unmovable;

  // The limit is that of a busy process, so that an idle one is promised what it will get.
  const Bytes from_budget = of_budget.share(card.budget, fixed, true);
  const Bytes limit = std::min(from_budget, on_card.share(on_offer, fixed, true));
  const Bytes share = busy ? limit
                           : std::min({limit, of_budget.share(card.budget, fixed, false),
                                       on_card.share(on_offer, fixed, false)});
  const Bytes free_now =
      std::min(excess(card.budget, of_budget.held), excess(card.reach, kept_free));
  account_.set_limit(limit);
  account_.set_others({.due = limit - share});
  account_.set_withheld(excess(share, free_now));
  is_owed_ = std::min(share, load.allocated + account_.observed()) > free_now;

  const Bytes demand = load.allocated + account_.observed();
  GpuSlot& slot = table_->own();
  const bool changed = replace(slot.demand, demand) | replace(slot.is_busy, busy) |
                       replace(slot.demand_on_card, std::min(demand, from_budget)) |
                       replace(slot.fixed, is_stuck(share) ? account_.used() : fixed);
  note(account_.used());
  slot.seen_at = Clock::now();
  header.total = card.total;
  header.unused = excess(card.reach, account_.used());
  if (changed) ++header.changes;
  return limit >= from_budget;
}

bool GpuShare::is_stuck(Bytes share) {
  const Bytes held = account_.used();
  if (held < std::exchange(held_before_, held) || held <= share) gave_at_ = Clock::now();
  return since(gave_at_) > kStuckAfter;
}

bool GpuShare::is_owed_memory() const {
  const Account& host = Ledger::instance().host;
  const Bytes due = excess(host.limit(), host.capacity() + host.observed());
  return is_owed_ || (host.capacity() > 0 && host.others() > due + kMiB);
}

}  // namespace oversub
