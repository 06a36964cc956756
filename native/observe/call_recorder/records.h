#pragma once

#include <cstdint>
#include <span>

// The events that docs/traces.md specifies, and oversub/tools/tune/records.py reads. Each is
// written when its call returns. Times are in nanoseconds.
namespace oversub::call_recorder {

inline constexpr const char* kVersion = "1";

// What launches have in common when they repeat. The argument words that could be addresses follow.
struct Shape {
  static constexpr std::uint8_t kKind = 128;
  // Older traces use 4.
  enum Flag : std::uint32_t { kPlain = 1, kSinglePass = 2, kGraph = 8, kForeach = 16 };
  std::uint64_t id, kernel, threads, stream;
  std::uint32_t flags;
  std::int32_t device;
};

struct Launch {
  static constexpr std::uint8_t kKind = 129;
  std::uint64_t shape;
};

struct TimedLaunch {
  static constexpr std::uint8_t kKind = 130;
  std::uint64_t shape, timer, in_driver, operands_on_host;
};

struct Timing {
  static constexpr std::uint8_t kKind = 131;
  std::uint64_t timer, elapsed;
};

// A memset has no source.
struct Copy {
  static constexpr std::uint8_t kKind = 132;
  std::uint64_t target, source, size, stream, duration;
  std::uint32_t waits;
  std::int32_t device;
};

struct Wait {
  static constexpr std::uint8_t kKind = 133;
  static constexpr std::uint64_t kAllStreams = 0;
  std::uint64_t stream, duration;
};

// These events have used their share of the trace, and there are no more.
struct End {
  static constexpr std::uint8_t kKind = 134;
  std::uint64_t share;
};

// False once they have ended.
bool is_recording();
void write_record(std::uint8_t kind, std::span<const std::byte> head,
                  std::span<const std::byte> rest);

template <class Record>
void write(const Record& record, std::span<const std::uint64_t> words = {}) {
  static_assert(std::has_unique_object_representations_v<Record>, "padding would reach the file");
  write_record(Record::kKind, std::as_bytes(std::span(&record, 1)), std::as_bytes(words));
}

}  // namespace oversub::call_recorder
