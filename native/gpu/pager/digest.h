#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/bytes.h"

namespace oversub {

// A fingerprint of each of a chunk's equal parts, to tell where a copy is no longer current.
// Cheap to copy.
class Digest {
 public:
  using Part = std::array<std::uint64_t, 2>;

  explicit Digest(std::vector<Part> parts)
      : parts_(std::make_shared<const std::vector<Part>>(std::move(parts))) {}

  bool operator==(const Digest& other) const {
    return parts_ == other.parts_ || *parts_ == *other.parts_;
  }

  // Whether at least half of the parts are as they were.
  bool is_mostly_like(const Digest& older) const {
    std::size_t same = 0;
    for (std::size_t part = 0; part < parts_->size(); ++part) same += is_like(older, part);
    return 2 * same >= parts_->size();
  }

  // The runs of parts that differ, in a chunk of this size.
  std::vector<Span> changes_since(const Digest& older, Bytes size) const {
    const Bytes each = size / parts_->size();
    std::vector<Span> runs;
    for (std::size_t part = 0; part < parts_->size(); ++part) {
      if (is_like(older, part)) continue;
      if (part == 0 || is_like(older, part - 1)) runs.push_back({part * each, 0});
      runs.back().size += each;
    }
    return runs;
  }

 private:
  bool is_like(const Digest& other, std::size_t part) const {
    return (*parts_)[part] == (*other.parts_)[part];
  }

  std::shared_ptr<const std::vector<Part>> parts_;
};

}  // namespace oversub
