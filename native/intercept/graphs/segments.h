#pragma once

#include "driver/handles.h"
#include "intercept/graphs/graph_use.h"

namespace oversub {

// Consecutive stages of a graph, as an executable graph of their own.
struct Segment {
  explicit Segment(std::vector<NodeUse> uses) : nodes(std::move(uses)), use(nodes) {}

  // Those of one kernel that does the work of all of these.
  KernelTraits traits() const;
  // For its launch.
  void name(Operands& operands) const;

  std::vector<NodeUse> nodes;
  GraphUse use;
  // Each node's handle in the graph that was cut, and in `graph`, by which `exec` is updated.
  std::vector<CUgraphNode> origins, handles;
  Graph graph;
  GraphExec exec;
};

// Segments that each bring in little data, and that do what `graph` does if they are launched in
// this order in one stream. None if it cannot be cut. `flags` are those of cuGraphInstantiate.
// Throws DriverError.
std::vector<Segment> cut_into_segments(CUgraph graph, const Pager& pager, std::uint64_t flags);

// Throws DriverError.
Graph clone_of(CUgraph graph);

}  // namespace oversub
