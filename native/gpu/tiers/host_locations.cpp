#include "gpu/tiers/host_locations.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "driver/capabilities.h"
#include "gpu/tiers/numa.h"

namespace oversub {
namespace {

// The first that can make a frame on no node in particular.
constexpr int kVersionWithAnyNode = 13000;

bool has_any_node_location() { return driver().version >= kVersionWithAnyNode; }

bool are_numa_calls_forbidden() {
  return syscall(SYS_get_mempolicy, nullptr, nullptr, 0, nullptr, 0) != 0 && errno == EPERM;
}

std::string cure_for(CUresult status) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return "free some RAM";
  if (hides_host_mapping()) return "do without the setting `hide`";
  return std::string(
             "give a container the NUMA system calls (docker run --cap-add SYS_NICE), or ") +
         (has_any_node_location() ? "run outside this container or virtual machine"
                                  : "install driver 580 or newer, which does without them");
}

}  // namespace

HostLocations::HostLocations(int nearest_node, const Trial& trial) {
  std::optional<DriverError> refusal;
  const auto admit = [&](CUmemLocation location) {
    try {
      trial(location);
      usable_.push_back(location);
      return true;
    } catch (const DriverError& error) {
      if (!refusal) refusal = error;
      return false;
    }
  };

  const std::vector<int> nodes = numa::pinnable_nodes(nearest_node);
  for (const int node : nodes.empty() ? std::vector{nearest_node} : nodes) {
    if (admit({CU_MEM_LOCATION_TYPE_HOST_NUMA, node})) reachable_.push_back(node);
  }
  if ((refusal || nodes.empty()) && has_any_node_location() &&
      admit({CU_MEM_LOCATION_TYPE_HOST, 0})) {
    reachable_ = nodes;
  }
  unreachable_ = numa::nodes_with_memory();
  std::erase_if(unreachable_, [&](int node) { return std::ranges::count(reachable_, node) > 0; });

  if (!refusal) return;
  problem_ = refusal->what();
  if (are_numa_calls_forbidden()) problem_ += ", and this process may not call get_mempolicy";
  cure_ = cure_for(refusal->status);
}

std::vector<CUmemLocation> HostLocations::order_for(Bytes size) const {
  std::vector<CUmemLocation> order = usable_;
  if (order.size() < 2) return order;
  const auto roomy = std::ranges::find_if(order, [&](const CUmemLocation& location) {
    return location.type == CU_MEM_LOCATION_TYPE_HOST || numa::room_on(location.id) >= size;
  });
  std::ranges::rotate(order, roomy);
  return order;
}

std::optional<Bytes> HostLocations::room() const {
  if (unreachable_.empty() || empty()) return std::nullopt;
  Bytes total = 0;
  for (const int node : reachable_) total += numa::room_on(node);
  return total;
}

}  // namespace oversub
