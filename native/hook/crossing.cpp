#include "hook/crossing.h"

#include "hook/session.h"

namespace oversub {

Crossing& crossing() noexcept {
  static thread_local Crossing state;
  return state;
}

bool exceeds_memory() noexcept {
  const Pager* pager = Session::instance().pager();
  return pager && pager->exceeds_memory();
}

}  // namespace oversub
