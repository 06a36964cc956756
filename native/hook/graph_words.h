#pragma once

#include <cuda.h>

#include <cstdint>
#include <vector>

namespace oversub {

// Each word that could be a GPU address in the graph's kernels, copies and memsets, once.
std::vector<std::uint64_t> addresses_in(CUgraph graph);

}  // namespace oversub
