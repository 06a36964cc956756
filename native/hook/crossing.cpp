#include "hook/crossing.h"

#include "hook/pagers.h"

namespace oversub {

Crossing& crossing() noexcept {
  static thread_local Crossing state;
  return state;
}

bool exceeds_memory() noexcept {
  return pagers().find([](const Pager& pager) { return pager.exceeds_memory(); }) != nullptr;
}

}  // namespace oversub
