#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "driver/driver.h"

namespace oversub {

// Where one GPU's host frames can be made. The driver takes a frame's pages from the one NUMA node
// that it is told, and may refuse a node that it claims to support, so each is tried. Thread-safe.
class HostLocations {
 public:
  // Makes and maps a frame there, or throws DriverError.
  using Trial = std::function<void(CUmemLocation)>;

  HostLocations() = default;
  HostLocations(int nearest_node, const Trial& trial);

  bool empty() const { return usable_.empty(); }
  // Why the driver refused one, if it did, and what would help.
  const std::string& problem() const { return problem_; }
  const std::string& cure() const { return cure_; }
  // Nodes whose memory the host budget counts, but which frames cannot be on.
  const std::vector<int>& unreachable_nodes() const { return unreachable_; }

  // The order in which to try them for a frame: nearest first, but those with room before the rest.
  std::vector<CUmemLocation> order_for(Bytes size) const;
  // What more can be pinned. Nothing if the budget says it: with every node in reach, or none.
  std::optional<Bytes> room() const;

 private:
  std::vector<CUmemLocation> usable_;
  std::vector<int> reachable_;
  std::vector<int> unreachable_;
  std::string problem_;
  std::string cure_;
};

}  // namespace oversub
