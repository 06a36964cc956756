#pragma once

#include <cuda.h>

#include <cstdint>
#include <span>
#include <vector>

namespace oversub {

// Each word that could be a GPU address in the graph's kernels, copies and memsets, once.
std::vector<std::uint64_t> addresses_in(CUgraphExec graph);
// These words are in some graph's node, which may be in a body that the driver will not show.
void note_graph_words(std::span<const std::uint64_t> words);

}  // namespace oversub
