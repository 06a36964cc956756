#pragma once

#include "entry/replay/machine.h"

namespace oversub::replay {

inline const CUcontext kContext = reinterpret_cast<CUcontext>(1);

// The default streams are one queue.
WorkQueue& queue_of(CUstream stream);

}  // namespace oversub::replay
