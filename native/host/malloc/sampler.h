#pragma once

#include <cstdint>

#include "base/bytes.h"
#include "base/fast_thread_local.h"
#include "host/malloc/preload/shim.h"

// Picks some of the small blocks for the trace. The bytes that a thread asks for are cut into equal
// strata, and the block that holds one random byte of a stratum stands for all of it.
namespace oversub::host {

// Call it once, outside malloc, before any small block reaches the hooks.
void prepare_sampler();

// Bytes until this thread's next chosen one.
OVERSUB_FAST_THREAD_LOCAL inline std::int64_t t_until_sample = 0;
Bytes weigh_sample(const Request& request);

// How many bytes this small block stands for: 0 for nearly all, and for all while not tracing.
inline Bytes sample_weight(const Request& request) {
  return (t_until_sample -= request.size) < 0 ? weigh_sample(request) : 0;
}

// How many blocks of `size` to count for a sample of that weight.
std::uint32_t blocks_in_sample(Bytes weight, Bytes size);

}  // namespace oversub::host
