#pragma once

#include "gpu/pager/pager.h"

namespace oversub {

// What a context starts with, for each thread.
inline constexpr Bytes kUsualStack = kKiB;

// A launch that needs a deeper stack makes the driver allocate one for every thread that the GPU
// can hold, which may be far more than the headroom. So chunks leave first. The context is current.
void make_room_for_stack(Pager& pager, Bytes per_thread);

}  // namespace oversub
