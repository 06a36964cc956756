#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

// The bytes of a trace, as docs/traces.md specifies them. Later releases must open what this one
// writes: add kinds, or fields at the end of a payload, and change nothing else.
namespace oversub::trace::format {

inline constexpr char kMagic[8] = {'\x89', 'O', 'V', 'T', 'R', 'A', 'C', 'E'};
inline constexpr std::uint32_t kVersion = 1;

struct Header {
  char magic[8];
  std::uint32_t version;
  std::uint32_t slot_size;
  std::uint64_t run;
  std::uint64_t wall_clock;  // Nanoseconds at time 0, here and in the next field.
  std::uint64_t steady_clock;
  std::uint64_t limit;
  std::uint32_t pid;
  std::uint32_t parent;
  std::uint32_t unused;
  std::uint32_t checksum;  // Of all the above.
};

enum class Content : std::uint32_t { kSummary = 1, kEvents = 2, kState = 3 };

struct Frame {
  std::uint32_t checksum;  // Of the rest of the frame, with its records.
  Content content;
  std::uint32_t size;
};

enum Kind : std::uint8_t {
  kFact = 1,
  kName,
  kSite,
  kMessage,
  kBreakdown,
  kSample,
  kGpuSample,
  kUse,
  kHeld,
  kHolder,
  kProgress,
  kFate = 13,
  kAllocated = 64,
  kFreed,
  kMoved,
  kStalled,
};

struct [[gnu::packed]] Record {
  std::uint32_t kind_and_size;  // The kind is the low byte.
  std::uint64_t time;
};

struct Site {
  std::uint32_t id, file, line, function, caller;
};

struct Message {
  std::uint32_t level, site;
};

struct [[gnu::packed]] Part {
  std::uint64_t size;
  std::uint8_t basis;
  std::uint16_t label_size, detail_size;
};

struct Sample {
  std::uint64_t host, host_limit, host_peak, host_chunks, host_others, swap;
  std::uint64_t spill, spill_limit, spill_peak, spill_others;
  std::uint64_t allocated, to_device, to_host, to_spill, from_spill, stalled;
  std::uint64_t arrays_read, arrays_written, arrays_stalled, budget_to_hold_all;
};

struct GpuSample {
  std::int64_t device;
  std::uint64_t used, limit, peak;
};

struct Use {
  std::uint64_t memory, low, high, peak, peak_time;
};

struct Owner {
  std::uint32_t site;
  std::uint8_t memory;
  std::uint8_t pooled;
  std::int16_t device;
};

struct Held {
  Owner owner;
  std::uint64_t bytes;
};

struct Holder {
  Owner owner;
  std::uint64_t bytes, blocks, bytes_at_peak, blocks_at_peak, most, total_bytes, total_blocks;
  std::uint64_t sampled_bytes;  // The part of `total_bytes` that is an estimate.
};

struct Fate {
  std::uint32_t pid, what, number;
};

struct Progress {
  std::uint64_t sequence, file_size, events, dropped_events, events_until, dropped_notes;
  std::uint64_t stalls, longest_stall;
  std::uint32_t ended, write_error;
};

struct Block {
  Owner owner;
  std::uint64_t address, size;
};

inline constexpr std::uint16_t kNoRoute = 0xffff;

struct Move {
  std::uint64_t duration, address, size;
  std::int32_t device;
  std::uint16_t route, copied;
  std::uint64_t transfer_start, transfer_end;  // From the move's start.
  std::uint64_t remapping, pinning;
};

struct Stall {
  std::uint64_t duration, operands;
  std::int64_t device;
  std::uint64_t loading, write_back, disk, remapping, kernels;
};

using Piece = std::span<const std::byte>;

template <class Plain>
Piece bytes_of(const Plain& value) {
  static_assert(std::has_unique_object_representations_v<Plain>, "padding would reach the file");
  return std::as_bytes(std::span(&value, 1));
}

inline Piece text_of(std::string_view text) { return std::as_bytes(std::span(text)); }

// zlib's CRC-32.
std::uint32_t checksum(Piece bytes);

}  // namespace oversub::trace::format
