#include "gpu/overflow_guard.h"

#include "base/fast_thread_local.h"
#include "gpu/pagers.h"

namespace oversub {

OverflowGuard& overflow_guard() noexcept {
  OVERSUB_FAST_THREAD_LOCAL static OverflowGuard state;
  return state;
}

Overflow overflow() noexcept {
  const KeepAlive alive;
  Overflow worst = Overflow::kNone;
  pagers().for_each([&](const Pager& pager) { worst = std::max(worst, pager.overflow()); });
  // A graph names whole allocations, so its tiles would move no less.
  return worst == Overflow::kDevice && Fences::capturing() ? Overflow::kNone : worst;
}

bool largest_exceeds_memory(int copies) noexcept {
  const KeepAlive alive;
  return pagers().find([&](const Pager& pager) {
    return copies * pager.largest_allocation() > pager.recent_capacity();
  });
}

bool only_cache_exceeds_memory() noexcept {
  const KeepAlive alive;
  const auto is_full = [](const Pager& pager) {
    return pager.recent_live() > pager.recent_capacity();
  };
  return overflow() == Overflow::kMemory && !pagers().find(is_full) && !Fences::capturing();
}

}  // namespace oversub
