#include "gpu/overflow_guard.h"

#include "base/fast_thread_local.h"
#include "gpu/pagers.h"

namespace oversub {

Crossing& crossing() noexcept {
  OVERSUB_FAST_THREAD_LOCAL static Crossing state;
  return state;
}

bool exceeds_memory() noexcept {
  const KeepAlive alive;
  return pagers().find([](const Pager& pager) { return pager.exceeds_memory(); }) != nullptr;
}

}  // namespace oversub
