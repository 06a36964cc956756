#pragma once

#include <string>

#include "common/bytes.h"
#include "host/message.h"

// What the rest of oversub tells of the host's memory, and adds to its out-of-memory errors.
// Thread-safe.
namespace oversub::insight {

// For malloc and free, so neither throws. An address that is not known is ignored.
void host_array_made(const void* start, Bytes size) noexcept;
void host_array_gone(const void* start) noexcept;

// Lines that list the largest holders, each after a newline, or "". This one needs no heap.
host::Message describe_host_holders();
inline host::Message with_host_holders(std::string_view text) {
  return host::Message("%.*s%s", static_cast<int>(text.size()), text.data(),
                       describe_host_holders().c_str());
}
// The same for the GPUs, or for one, and what lies unused in the pools.
std::string describe_gpu_holders(int device = -1);

// What sets the host limit that is in force: "--host-budget", a cgroup, the machine.
const char* host_limit_name();
// What raises it: "Raise --host-budget", or else.
const char* host_cure();
// Whether it is --spill-budget that limits the spill files, and not the disk.
bool is_at_spill_budget();

// Like `format_bytes`, but never rounds up.
std::string format_at_most(Bytes bytes);

}  // namespace oversub::insight
