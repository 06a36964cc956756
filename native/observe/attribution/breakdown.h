#pragma once

#include <optional>
#include <string>
#include <vector>

#include "observe/attribution/registry.h"

// Where the memory is just now. Thread-safe. It takes some milliseconds, and creates no context.
namespace oversub::insight {

struct Part {
  enum class Basis : std::uint8_t { kMeasured, kEstimated, kRemainder };

  std::string name;
  std::int64_t size;  // Only a remainder can be negative, if estimates are too high.
  Basis basis;
  std::string detail;
};

struct Breakdown {
  // Leaves out a part of no size.
  void add(std::string name, Bytes size, Part::Basis basis, std::string detail = "");
  // Makes the parts add up to `used`.
  void add_remainder(std::string detail);

  std::string title;
  int device;  // Negative for the host.
  Bytes used;
  Bytes total;
  std::string source;  // Of those two figures.
  std::vector<Part> parts;
};

// One for each GPU on which the process has a context.
std::vector<Breakdown> gpu_breakdowns();
Breakdown host_breakdown();
// Both, the host last.
std::vector<Breakdown> breakdowns();

// Largest first. With `device`, only of that GPU, or of every GPU if it is negative.
std::vector<Holder> largest_holders(std::size_t count, std::optional<int> device = std::nullopt);

std::string as_text(const Breakdown& breakdown);
// Each line comes after a newline.
std::string as_lines(const std::vector<Holder>& holders);

}  // namespace oversub::insight
