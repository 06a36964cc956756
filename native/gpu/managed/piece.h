#pragma once

#include <optional>
#include <vector>

#include "gpu/pager/table.h"
#include "policy/forecast.h"

namespace oversub::managed {

// What the driver has been told to do on a fault.
enum class Advice : std::uint8_t {
  kNone,     // Migrate it, so that a use which the hook cannot see still brings it to the GPU.
  kOverBus,  // Leave it on the host, and let the GPU reach it there.
  kOnDevice,
  kReadMostly,  // Copy it, so that the host's copy stays good.
};

// The unit that is steered.
struct Piece {
  Extent extent;
  Bytes allocation_size = 0;
  // Where we last sent it. The driver does not say where it is, and faults move it too.
  Tier place = Tier::kNone;

  // The steering's.
  UseHistory history;
  std::uint64_t named_by = 0;  // The latest call that wanted it on the GPU.
  int keeps = 0;
  bool fetched_early = false;  // And not named since.
  bool expelled = false;       // By the program, and not named since.

  // The courier's.
  Advice advice = Advice::kNone;
  std::uint64_t batch = 0;  // The one that last brought it to the GPU.
  std::optional<std::size_t> fingerprint;
  bool seems_constant = false;  // It had not changed when it last left the GPU.
};

// Moves, in the order in which they are made.
struct Plan {
  std::vector<Piece*> to_host;
  std::vector<Piece*> over_bus;
  std::vector<Piece*> strays;  // Also to the host, in case a fault has taken them to the GPU.
  std::vector<Piece*> to_device;
  Bytes bytes_from_host = 0;  // The rest of `to_device` has never been used, and costs no copy.
};

}  // namespace oversub::managed
