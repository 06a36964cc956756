#pragma once

#include <cstdint>
#include <string>

namespace oversub {

using Bytes = std::uint64_t;

inline constexpr Bytes kKiB = 1 << 10;
inline constexpr Bytes kMiB = 1 << 20;
inline constexpr Bytes kGiB = 1 << 30;

struct Span {
  Bytes offset = 0;
  Bytes size = 0;
};

constexpr Bytes round_up(Bytes value, Bytes unit) { return (value + unit - 1) / unit * unit; }
constexpr Bytes round_down(Bytes value, Bytes unit) { return value / unit * unit; }

// `a - b`, or 0 where that would be negative.
constexpr Bytes excess(Bytes a, Bytes b) { return a > b ? a - b : 0; }

// "512 MiB", "1.50 GiB".
std::string format_bytes(Bytes bytes);
// The same, but never rounded up.
std::string format_at_most(Bytes bytes);

}  // namespace oversub
