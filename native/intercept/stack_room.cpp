#include "intercept/stack_room.h"

namespace oversub {

void make_room_for_stack(Pager& pager, Bytes per_thread) {
  const OwnCalls own;
  std::size_t depth = 0, unused = 0, total = 0;
  if (driver().cuCtxGetLimit(&depth, CU_LIMIT_STACK_SIZE) != CUDA_SUCCESS || per_thread <= depth ||
      driver().cuMemGetInfo(&unused, &total) != CUDA_SUCCESS) {
    return;
  }
  // The old stack may be freed only after the new one is made.
  const Bytes needed = per_thread * resident_threads(pager.gpu().device());
  if (needed > unused) pager.give_way(needed - unused);
}

}  // namespace oversub
