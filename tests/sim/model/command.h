// Work that can be queued in a stream or kept in a graph.
#pragma once

#include <variant>

#include "model/kernel.h"

namespace sim {

struct Graph;

struct Copy {
  // Rows and slices of one side, with the offsets of the description applied.
  struct Layout {
    Access::Side start;
    size_t pitch, slice_pitch;

    Access::Side row(size_t y, size_t z) const {
      return {start.address + z * slice_pitch + y * pitch, start.pageable, start.named};
    }
  };

  CUDA_MEMCPY3D description;
  Layout to, from;
  std::shared_ptr<std::vector<char>> staged;  // What `from` points to, if it was staged.
};

using Memset = CUDA_MEMSET_NODE_PARAMS;
using HostCall = CUDA_HOST_NODE_PARAMS;
using ChildGraph = std::shared_ptr<Graph>;
using Command = std::variant<Launch, Copy, Memset, HostCall, ChildGraph>;

// Checks a launch, and copies its arguments.
Launch make_launch(CUfunction function, std::array<unsigned, 3> grid, std::array<unsigned, 3> block,
                   unsigned shared_bytes, void** arguments, void** extra);

CUgraphNodeType type_of(const Command& command);
std::string name_of(const Command& command);
// Without the driver's lock.
void execute(const Command& command, Access& memory);

}  // namespace sim
