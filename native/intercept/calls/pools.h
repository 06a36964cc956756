#pragma once

#include <cuda.h>

#include <optional>

namespace oversub {

// One of the driver's stream-ordered pools of GPU memory.
struct DriverPool {
  CUdevice device;
  // Otherwise the program has asked for what only the driver gives: exports, or a limit of its own.
  bool can_be_paged = true;
};

// Nothing for a pool of other memory, or one that was made before oversub started. Thread-safe. The
// caller holds an OwnCalls.
std::optional<DriverPool> describe_pool(CUmemoryPool pool);

}  // namespace oversub
