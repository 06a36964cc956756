#pragma once

#include <vector>

#include "base/bytes.h"

// What Linux says of the machine's NUMA nodes. The lists are empty where it says nothing.
namespace oversub::numa {

// Those that MemAvailable, and so the host budget, counts.
std::vector<int> nodes_with_memory();
// Those whose pages a driver can pin, nearest to `origin` first. A GPU's own node is not one.
std::vector<int> pinnable_nodes(int origin);
// What can be pinned there and still leave headroom for whatever is bound to the node.
Bytes room_on(int node);

}  // namespace oversub::numa
