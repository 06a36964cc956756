#pragma once

#include <optional>

#include "policy/uses.h"

namespace oversub {

// Whether temporaries that wait long for their last use come back in the order in which they were
// made, as a cache that is copied to grow does, or in reverse, as activations do. Pure.
class ReturnOrder {
 public:
  // One that lay idle from `since` for so long. `weight` is its share of what is remembered.
  void observe(Position since, Position wait, double weight) {
    const bool is_later = since > mean_since_;
    in_order_ += (is_later - in_order_) * weight;
    mean_since_ += static_cast<Position>((since - mean_since_) * weight);
    wait_ = wait;
  }

  // How long each waits, if the first in is the first out.
  std::optional<Position> wait() const {
    return in_order_ > 0.9 ? std::optional(wait_) : std::nullopt;
  }

 private:
  Position mean_since_ = 0;
  Position wait_ = 0;
  double in_order_ = 0;
};

}  // namespace oversub
