#pragma once

#include <optional>
#include <string>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/message.h"

namespace oversub {

// Traces store these numbers.
enum class Route : std::uint8_t { kToDevice, kToHost, kToSpill, kFromSpill };

// A move of one chunk that has just ended. What was not measured stays zero.
struct MoveEvent {
  std::optional<Route> route;  // None if the chunk was only remapped, or memory only pinned.
  int device = 0;
  std::uint64_t address = 0;
  Bytes size = 0;       // The chunk's, even if only parts of it were written.
  bool copied = false;  // A clean chunk moves without a copy.
  Instant start{};
  // When the copy reached the head of its link's queue, and when it ended.
  Instant transfer_start{}, transfer_end{};
  // In the driver's calls that map and unmap, and in those that make new host memory.
  Duration remapping{}, pinning{};
};

// What a stall waited for. Each moment has one cause at most, and may have none.
struct StallCauses {
  Duration loading{};     // Data coming over the bus.
  Duration write_back{};  // Data leaving the GPU to make room.
  Duration disk{};
  Duration remapping{};  // Or pinning.
  Duration kernels{};    // Earlier work that holds the memory.
};

// All that the lower layers tell observe/, and ask of it. entry/ fills the table as the library
// loads. Each function is thread-safe.
struct Observers {
  // For malloc and free. An address that is not known is ignored.
  void (*host_array_made)(const void* start, Bytes size) noexcept;
  void (*host_array_gone)(const void* start) noexcept;
  // While tracing: a block that stands for small ones of `size` in all, of which `blocks` are large
  // enough to count. Its end is told as an array's is.
  void (*small_blocks_sampled)(const void* start, Bytes size, std::uint32_t blocks) noexcept;
  // Puts the error in the trace, with this thread's line. It prints nothing.
  void (*ran_out_of_memory)(std::string_view explanation) noexcept;

  // The totals of host arrays' stalls and disk traffic may have grown.
  void (*host_arrays_paged)();

  // Ask before working out the arguments of the next two. Each has just ended.
  bool (*is_tracing)();
  void (*moved)(const MoveEvent&);
  void (*stalled)(int device, Bytes operands, Instant start, const StallCauses&);

  // Lines that list the largest holders, each after a newline, or "". The first needs no heap.
  Message (*describe_host_holders)();
  std::string (*describe_gpu_holders)();
  // "the 763 MiB array from train.py:5", for the one at or just after this address. Needs no heap.
  Message (*describe_host_array)(const void* address);
  // "other processes hold 3.00 GiB (process 12 has 2.00 GiB)", or "" if that is little or unknown.
  std::string (*describe_other_processes)(int device);
  // The library that is calling the driver on this thread: "JAX", or "the program".
  std::string (*name_caller)();
};

const Observers& observers();
void set_observers(const Observers& table);

Message with_host_holders(std::string_view text);

}  // namespace oversub
