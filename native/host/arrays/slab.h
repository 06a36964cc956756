#pragma once

#include <map>
#include <optional>

#include "base/bytes.h"

namespace oversub::host {

// Divides a range among many small arrays, which would each cost a mapping otherwise.
class Slab {
 public:
  struct Place {
    Bytes offset;
    bool is_zero;
  };

  explicit Slab(Bytes size) : size_(size), free_{{0, size}} {}

  // The lowest place that fits, so that arrays lie in the order of their birth.
  std::optional<Place> take(Bytes size);
  void give_back(Bytes offset, Bytes size);

  Bytes used() const { return used_; }
  Bytes room() const { return size_ - used_; }

 private:
  Bytes size_;
  Bytes used_ = 0;
  Bytes never_used_from_ = 0;
  std::map<Bytes, Bytes> free_;  // offset to size
};

}  // namespace oversub::host
