#include "gpu/pager/host_tier_share.h"

#include <algorithm>

#include "gpu/tiers/frames.h"
#include "gpu/tiers/pin_limit.h"

namespace oversub {

struct Seat::Commons {
  explicit Commons(const std::string& spill_dir) : spill(spill_dir, Ledger::instance().spill) {}

  // Raises each allowance towards `goal(need)`, by equal amounts where `left` is not enough.
  template <class Goal>
  void share_out(Bytes& left, Goal goal) {
    const auto lack = [&](const Seat* seat) { return excess(goal(seat->need_), seat->allowance_); };
    std::ranges::sort(seats, {}, lack);
    for (std::size_t index = 0; index < seats.size(); ++index) {
      const Bytes given = std::min(lack(seats[index]), left / (seats.size() - index));
      seats[index]->allowance_ += given;
      left -= given;
    }
  }

  void divide(Bytes capacity) {
    Bytes left = capacity;
    for (Seat* seat : seats) left = excess(left, seat->allowance_ = seat->need_.least);
    // Half of what each of two calls needs would serve neither, so the older one comes first.
    std::ranges::sort(seats, {}, [](const Seat* seat) { return seat->need_.waiting_since; });
    for (Seat* seat : seats) {
      const Bytes given = std::min(excess(seat->need_.urgent, seat->allowance_), left);
      seat->allowance_ += given;
      left -= given;
    }
    share_out(left, [](const HostNeed& need) { return need.active ? need.wanted : 0; });
    share_out(left, [](const HostNeed& need) { return need.wanted; });
    share_out(left, [](const HostNeed& need) { return need.active ? need.useful : 0; });
    share_out(left, [](const HostNeed& need) { return need.held; });
    share_out(left, [&](const HostNeed&) { return capacity; });
  }

  // Other processes that share the budget make room for this much.
  void publish_overflow() const {
    Bytes total = 0;
    for (const Seat* seat : seats) total += std::max(seat->need_.wanted, seat->need_.urgent);
    Ledger::instance().host_overflow = total;
  }

  SpillFile spill;
  std::atomic<int> count{0};
  std::mutex mutex;
  std::vector<Seat*> seats;
  PinLimit pin_limit;
};

Seat::Seat(const std::string& spill_dir, std::function<void()> wake) : wake_(std::move(wake)) {
  static std::mutex& joining = *new std::mutex;
  static auto& current = *new std::weak_ptr<Commons>;
  std::lock_guard one_at_a_time(joining);
  commons_ = current.lock();
  if (!commons_) current = commons_ = std::make_shared<Commons>(spill_dir);
  std::lock_guard lock(commons_->mutex);
  commons_->seats.push_back(this);
  ++commons_->count;
}

void Seat::leave() {
  std::lock_guard lock(commons_->mutex);
  commons_->count -= std::erase(commons_->seats, this);
  commons_->publish_overflow();
}

SpillFile& Seat::spill() { return commons_->spill; }

int Seat::pagers() const { return commons_->count; }

Bytes Seat::post(const HostNeed& need, Bytes capacity) {
  std::lock_guard lock(commons_->mutex);
  need_ = need;
  const auto is_over = [](const Seat* seat) { return seat->need_.held > seat->allowance_; };
  std::vector<Seat*> were_within = commons_->seats;
  std::erase_if(were_within, is_over);
  commons_->divide(capacity);
  commons_->publish_overflow();
  for (Seat* seat : were_within) {
    if (seat != this && is_over(seat)) seat->wake_();
  }
  return allowance_;
}

Bytes Seat::others(Bytes HostNeed::* field) const {
  std::lock_guard lock(commons_->mutex);
  Bytes total = 0;
  for (const Seat* seat : commons_->seats) total += seat == this ? 0 : seat->need_.*field;
  return total;
}

bool Seat::is_owed_memory() const {
  if (pagers() < 2) return false;
  std::lock_guard lock(commons_->mutex);
  // It is owed what an older call holds, too, once that has run.
  if (need_.urgent > allowance_ && std::ranges::any_of(commons_->seats, [&](const Seat* seat) {
        return seat != this && seat->need_.urgent > seat->need_.least;
      })) {
    return true;
  }
  return std::ranges::any_of(commons_->seats, [&](const Seat* seat) {
    return seat != this && seat->need_.held > seat->allowance_;
  });
}

void Seat::note_refusal(Bytes size) {
  std::lock_guard lock(commons_->mutex);
  commons_->pin_limit.refused_above(excess(Ledger::instance().host.charged(), size));
}

Bytes Seat::ceiling(const HostLocations& locations) const {
  const std::optional<Bytes> room = locations.room();
  const Bytes on_nodes = room ? Ledger::instance().host.charged() + *room : FramePool::kUnlimited;
  std::lock_guard lock(commons_->mutex);
  return std::min(on_nodes, commons_->pin_limit.in_force().value_or(on_nodes));
}

}  // namespace oversub
