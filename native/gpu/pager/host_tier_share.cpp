#include "gpu/pager/host_tier_share.h"

#include <algorithm>

#include "gpu/tiers/frames.h"
#include "gpu/tiers/pin_limit.h"

namespace oversub {

struct HostTierShare::HostTier {
  explicit HostTier(const std::string& spill_dir) : spill(spill_dir, Ledger::instance().spill) {}

  // Raises each allowance towards `goal(need)`, by equal amounts where `left` is not enough.
  template <class Goal>
  void share_out(Bytes& left, Goal goal) {
    const auto lack = [&](const HostTierShare* share) {
      return excess(goal(share->need_), share->allowance_);
    };
    std::ranges::sort(shares, {}, lack);
    for (std::size_t index = 0; index < shares.size(); ++index) {
      const Bytes given = std::min(lack(shares[index]), left / (shares.size() - index));
      shares[index]->allowance_ += given;
      left -= given;
    }
  }

  void divide(Bytes capacity) {
    Bytes left = capacity;
    for (HostTierShare* share : shares) left = excess(left, share->allowance_ = share->need_.least);
    // Half of what each of two calls needs would serve neither, so the older one comes first.
    std::ranges::sort(shares, {},
                      [](const HostTierShare* share) { return share->need_.waiting_since; });
    for (HostTierShare* share : shares) {
      const Bytes given = std::min(excess(share->need_.urgent, share->allowance_), left);
      share->allowance_ += given;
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
    for (const HostTierShare* share : shares)
      total += std::max(share->need_.wanted, share->need_.urgent);
    Ledger::instance().host_overflow = total;
  }

  SpillFile spill;
  std::atomic<int> count{0};
  std::mutex mutex;
  std::vector<HostTierShare*> shares;
  PinLimit pin_limit;
};

HostTierShare::HostTierShare(const std::string& spill_dir, std::function<void()> wake)
    : wake_(std::move(wake)) {
  static std::mutex& joining = *new std::mutex;
  static auto& current = *new std::weak_ptr<HostTier>;
  std::lock_guard one_at_a_time(joining);
  tier_ = current.lock();
  if (!tier_) current = tier_ = std::make_shared<HostTier>(spill_dir);
  std::lock_guard lock(tier_->mutex);
  tier_->shares.push_back(this);
  ++tier_->count;
}

void HostTierShare::leave() {
  std::lock_guard lock(tier_->mutex);
  tier_->count -= std::erase(tier_->shares, this);
  tier_->publish_overflow();
}

SpillFile& HostTierShare::spill() { return tier_->spill; }

int HostTierShare::pagers() const { return tier_->count; }

Bytes HostTierShare::post(const HostNeed& need, Bytes capacity) {
  std::lock_guard lock(tier_->mutex);
  need_ = need;
  const auto is_over = [](const HostTierShare* share) {
    return share->need_.held > share->allowance_;
  };
  std::vector<HostTierShare*> were_within = tier_->shares;
  std::erase_if(were_within, is_over);
  tier_->divide(capacity);
  tier_->publish_overflow();
  for (HostTierShare* share : were_within) {
    if (share != this && is_over(share)) share->wake_();
  }
  return allowance_;
}

Bytes HostTierShare::others(Bytes HostNeed::* field) const {
  std::lock_guard lock(tier_->mutex);
  Bytes total = 0;
  for (const HostTierShare* share : tier_->shares) total += share == this ? 0 : share->need_.*field;
  return total;
}

bool HostTierShare::is_owed_memory() const {
  if (pagers() < 2) return false;
  std::lock_guard lock(tier_->mutex);
  // It is owed what an older call holds, too, once that has run.
  if (need_.urgent > allowance_ &&
      std::ranges::any_of(tier_->shares, [&](const HostTierShare* share) {
        return share != this && share->need_.urgent > share->need_.least;
      })) {
    return true;
  }
  return std::ranges::any_of(tier_->shares, [&](const HostTierShare* share) {
    return share != this && share->need_.held > share->allowance_;
  });
}

void HostTierShare::note_refusal(Bytes size) {
  std::lock_guard lock(tier_->mutex);
  tier_->pin_limit.refused_above(excess(Ledger::instance().host.charged(), size));
}

Bytes HostTierShare::ceiling(const HostLocations& locations) const {
  const std::optional<Bytes> room = locations.room();
  const Bytes on_nodes = room ? Ledger::instance().host.charged() + *room : FramePool::kUnlimited;
  std::lock_guard lock(tier_->mutex);
  return std::min(on_nodes, tier_->pin_limit.in_force().value_or(on_nodes));
}

}  // namespace oversub
