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
constexpr Bytes kHeadroomInCompany = 256 * kMiB;

std::uint64_t budget_identity() { return std::hash<std::string>()(budget_path()); }

// The other processes of our budget, or all that are on the card.
class Rivals {
 public:
  enum Scope { kOfBudget, kOnCard };

  Rivals(const GpuRoster& roster, Scope scope) : roster_(roster), scope_(scope) {
    for_each([&](const GpuSeat& seat) {
      ++count;
      held += seat.held;
      fixed_ += fixed_in(seat);
    });
  }

  // Our part of `pool`, if `own_fixed` of ours cannot move.
  Bytes share(Bytes pool, Bytes own_fixed, bool is_busy) const {
    if (count == 0) return pool;
    const Bytes movable =
        fair_share(excess(pool, own_fixed + fixed_), is_busy, count, [&](auto visit) {
          for_each([&](const GpuSeat& seat) {
            if (!seat.is_responsive(now_)) return;
            const Bytes demand = scope_ == kOfBudget ? seat.demand : seat.demand_on_card;
            visit(excess(demand, seat.fixed), seat.is_busy.load());
          });
        });
    return std::min(own_fixed + movable, pool);
  }

  int count = 0;
  Bytes held = 0;

 private:
  Bytes fixed_in(const GpuSeat& seat) const {
    return seat.is_responsive(now_) ? std::min<Bytes>(seat.fixed, seat.held) : seat.held.load();
  }

  template <class Visit>
  void for_each(Visit visit) const {
    roster_.for_each_other([&](const GpuSeat& seat) {
      if (scope_ == kOnCard || seat.budget == roster_.own().budget) visit(seat);
    });
  }

  const GpuRoster& roster_;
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
    : roster_(GpuRoster::of(uuid)), account_(account) {
  if (roster_) account_.set_overseer(this);
}

GpuShare::~GpuShare() {
  if (!roster_) return;
  account_.set_overseer(nullptr);
  GpuSeat& seat = roster_->own();
  seat.held = seat.fixed = seat.demand = seat.demand_on_card = 0;
  ++roster_->header().changes;
}

std::optional<Bytes> GpuShare::agreed_budget(Bytes total) {
  BudgetRoster* budget = shared_budget();
  const AskedSize asked{budget ? budget->header().asked(BudgetKind::kDevice).load() : 0};
  return asked ? std::optional(asked.of(total)) : std::nullopt;
}

// Posted first and checked afterwards, so that of two that charge at once, one sees both.
bool GpuShare::approve(Bytes held) {
  note(held);
  if (roster_->seats().size() < 2) return true;
  if (held + Rivals(*roster_, Rivals::kOfBudget).held <= budget_) return true;
  was_refused_ = true;
  return false;
}

void GpuShare::note(Bytes held) {
  const Bytes before = roster_->own().held.exchange(held);
  if (before == held) return;
  GpuHeader& header = roster_->header();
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
  if (!roster_ || roster_->seats().size() < 2 || Clock::now() < quiet_until_) return false;
  const GpuSeat& seat = roster_->own();
  return roster_->header().changes != changes_ || was_refused_ || busy != seat.is_busy ||
         load.allocated + account_.observed() != seat.demand;
}

bool GpuShare::divide(const Card& card, const Load& load) {
  const bool busy = is_busy(load);
  if (!roster_) {
    const Bytes headroom = card.headroom.value_or(automatic_headroom(card.total, card.reach));
    account_.set_limit(std::min(card.budget, excess(card.reach, headroom)));
    return account_.limit() >= card.budget;
  }
  GpuHeader& header = roster_->header();
  keep_limit_for(2ms);
  changes_ = header.changes;
  was_refused_ = false;
  budget_ = card.budget;
  roster_->own().budget = budget_identity();
  roster_->sweep(true);

  const Rivals of_budget(*roster_, Rivals::kOfBudget), on_card(*roster_, Rivals::kOnCard);
  const Bytes least_headroom = on_card.count > 0 ? std::min(kHeadroomInCompany, card.total / 8) : 0;
  const Bytes reach_of_all = std::min(card.reach + on_card.held, card.total);
  const Bytes headroom = card.headroom.value_or(automatic_headroom(card.total, reach_of_all));
  const Bytes kept_free = std::max(headroom, least_headroom) + roster_->wanted_for_contexts();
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
  GpuSeat& seat = roster_->own();
  const bool changed = replace(seat.demand, demand) | replace(seat.is_busy, busy) |
                       replace(seat.demand_on_card, std::min(demand, from_budget)) |
                       replace(seat.fixed, is_stuck(share) ? account_.used() : fixed);
  note(account_.used());
  seat.seen_at = Clock::now();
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
