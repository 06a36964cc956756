#include "gpu/pager/demand.h"

#include <algorithm>

namespace oversub {

void Demand::assign(Bytes device_capacity, Bytes host_capacity, bool maps_host) {
  device_capacity = excess(device_capacity, device_reserve);
  Bytes total = 0;
  for (const Want& want : wants) total += want.chunk->size;
  fills_host = total > host_capacity;
  for (Want& want : wants) want.goal = want.chunk->keeps > 0 ? want.chunk->home : Tier::kNone;

  const auto place = [&](Tier tier, auto belongs) {
    Bytes& capacity = tier == Tier::kDevice ? device_capacity : host_capacity;
    for (Want& want : wants) {
      if (want.goal != Tier::kNone || want.chunk->size > capacity || !belongs(want)) continue;
      want.goal = tier;
      capacity -= want.chunk->size;
    }
  };
  for (const bool optional : {false, true}) {
    const auto any = [&](const Want& want) { return want.optional == optional; };
    const auto there = [&](const Want& want) {
      return any(want) && want.chunk->heading == Tier::kDevice;
    };
    place(Tier::kDevice, [&](const Want& want) { return there(want) && want.on_device; });
    if (!over_the_bus) {
      place(Tier::kDevice, [&](const Want& want) { return any(want) && want.on_device; });
    }
    place(Tier::kDevice, there);
    if (!over_the_bus) {
      place(Tier::kDevice, [&](const Want& want) {
        return any(want) && want.chunk->heading == Tier::kNone && !want.streamed;
      });
    }
    if (maps_host) place(Tier::kHost, any);
    place(Tier::kDevice, any);
  }
  fits = std::ranges::all_of(
      wants, [](const Want& want) { return want.optional || want.goal != Tier::kNone; });
}

void Demand::forget_freed() {
  std::erase_if(wants, [](const Want& want) { return want.chunk->owner->freed; });
}

bool Demand::met() const { return fits && std::ranges::all_of(wants, &Want::met); }

Bytes Demand::required_bytes() const {
  Bytes total = 0;
  for (const Want& want : wants) total += want.optional ? 0 : want.chunk->size;
  return total;
}

std::optional<Timeout> Demand::timeout(Duration waited, bool at_rest,
                                       const PagerOptions& options) const {
  if (!fits && waited > options.patience() / 8) return Timeout::kOversized;
  if (at_rest && over_the_bus && waited > options.patience() / 4) return Timeout::kImmovable;
  if (waited > options.stall_timeout) return Timeout::kStalled;
  return std::nullopt;
}

void DemandQueue::push(Demand& demand) {
  if (empty()) waiting_since_ = Clock::now();
  queue_.push_back(&demand);
}

void DemandQueue::remove(Demand& demand) {
  std::erase(queue_, &demand);
  if (empty()) stalled_ += since(waiting_since_);
}

}  // namespace oversub
