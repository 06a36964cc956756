#pragma once

#include <optional>
#include <string>

#include "gpu/pager/chunk.h"

namespace oversub {

enum class Action : std::uint8_t {
  kBack,      // Give it memory for the first time, and map that.
  kMap,       // Map its home frame.
  kUnmap,     // Unmap it.
  kDrop,      // Unmap it and forget its contents.
  kPageIn,    // Host to GPU.
  kPageOut,   // GPU to host.
  kSpillOut,  // Host to file.
  kSpillIn,   // File to host.
};

// One step of one chunk. The planner starts it, a mover carries it out with no lock held, and
// Residence::finish commits the outcome. A failed move leaves the chunk's bytes where they were.
struct Move {
  Action action;
  Chunk* chunk;
  FramePtr target;  // Null for a page-out into the chunk's shadow.

  bool mapped = false;
  Bytes copied = 0;  // None of a clean chunk, and perhaps a part of one that is in the file.
  std::optional<Digest> digest;
  SpillFile::Blocks blocks;
  std::string error;
  // When its bytes were on the link, and what the driver's other calls took.
  Instant transfer_start{}, transfer_end{};
  Duration remapping{}, pinning{};
  bool out_of_memory = false;
  bool cancelled = false;  // The chunk turned out to be in use, and was not touched.
};

}  // namespace oversub
