#pragma once

#include <optional>

#include "intercept/call.h"

// One GPU's work on another's paged memory.
namespace oversub {

// The contexts that own the two ends of a copy.
struct PeerRoute {
  CUcontext target;
  CUcontext source;
};

// Nothing unless the ends are on two different GPUs.
std::optional<PeerRoute> peer_route(CUdeviceptr target, CUdeviceptr source);

// Whether the GPU of this stream has access to `address`, or that is not paged memory.
bool can_reach(CUstream stream, CUdeviceptr address);
// Gives it access to the call's operands, if the hardware allows. The driver copies and fills its
// own memory from any GPU, but mapped memory only from one that the mapping is open to.
void let_reach_operands(Call& call, CUstream stream);

}  // namespace oversub
