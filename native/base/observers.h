#pragma once

#include <string>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/message.h"

namespace oversub {

// Traces store these numbers.
enum class Route : std::uint8_t { kToDevice, kToHost, kToSpill, kFromSpill };

// All that the lower layers tell observe/, and ask of it. entry/ fills the table as the library
// loads. Each function is thread-safe.
struct Observers {
  // For malloc and free. An address that is not known is ignored.
  void (*host_array_made)(const void* start, Bytes size) noexcept;
  void (*host_array_gone)(const void* start) noexcept;

  // Ask before working out the arguments of the next two. Each began at `start` and has just ended.
  bool (*is_tracing)();
  void (*moved)(Route, int device, std::uint64_t address, Bytes size, bool copied, Instant start);
  void (*stalled)(int device, Bytes operands, Instant start);

  // Lines that list the largest holders, each after a newline, or "". The first needs no heap.
  Message (*describe_host_holders)();
  std::string (*describe_gpu_holders)();
  // "other processes hold 3.00 GiB (process 12 has 2.00 GiB)", or "" if that is little or unknown.
  std::string (*describe_other_processes)(int device);
};

const Observers& observers();
void set_observers(const Observers& table);

Message with_host_holders(std::string_view text);

}  // namespace oversub
