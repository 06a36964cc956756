#pragma once

#include <array>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/bytes.h"
#include "observe/trace/frame.h"

namespace oversub::trace {

// What each call site holds: now, and at the exact peak of its kind of memory. A change takes
// constant time. Not thread-safe.
class Holders {
 public:
  explicit Holders(std::size_t capacity) : capacity_(capacity) {}

  // `line` is the owner's site without its callers. It stands in for new sites once half of the
  // capacity is used. When all is, they count as unknown. `stands_for` is as in `Block`.
  void add(format::Owner owner, std::uint32_t line, Bytes size,
           std::optional<std::uint32_t> stands_for, std::uint64_t time);
  void remove(format::Owner owner, std::uint32_t line, Bytes size,
              std::optional<std::uint32_t> stands_for);
  Bytes live(std::uint8_t memory) const { return levels_[memory].now; }
  bool has_overflowed() const { return has_overflowed_; }

  // What has changed since the last call.
  void write_changes(Frame& frame, std::uint64_t time);
  // Allocates nothing.
  void write_totals(Frame& frame, std::uint64_t time) const;

 private:
  struct Entry {
    format::Holder totals;
    // The peak that `totals` has figures for. If there has been a later one, this entry has not
    // changed since, so its present figures are those of the peak.
    Bytes noted_peak = 0;
    Bytes written = 0;
  };
  struct Level {
    Bytes now = 0, low = 0, high = 0, peak = 0;
    std::uint64_t peak_time = 0;
  };

  Entry& entry_to_change(format::Owner owner, std::uint32_t line);
  [[gnu::noinline]] Entry& look_up(format::Owner owner, std::uint32_t line);
  format::Holder totals_of(const Entry& entry) const;
  void write_levels(Frame& frame, std::uint64_t time) const;

  std::size_t capacity_;
  bool has_overflowed_ = false;
  std::unordered_map<std::uint64_t, Entry> entries_;
  std::array<std::pair<std::uint64_t, Entry*>, 256> recent_{};  // By owner.
  std::array<Level, 4> levels_;
  std::vector<format::Held> changes_;
};

}  // namespace oversub::trace
