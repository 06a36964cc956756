#pragma once

#include <algorithm>
#include <optional>

#include "base/bytes.h"
#include "base/clock.h"

namespace oversub {

// How much host memory the driver will pin, as learnt from its refusals. Only a further request can
// show that it would give more, so the limit lapses: at first soon, and later each time that the
// refusal is repeated. Not thread-safe.
class PinLimit {
 public:
  void refused_above(Bytes level) {
    const Instant now = Clock::now();
    if (now >= lapses_at_) {
      const bool is_repeated = now < lapses_at_ + kLongest;
      span_ = is_repeated ? std::min(2 * span_, kLongest) : kShortest;
      lapses_at_ = now + span_;
      level_ = level;
    }
    level_ = std::min(level_, level);
  }

  std::optional<Bytes> in_force() const {
    return Clock::now() < lapses_at_ ? std::optional(level_) : std::nullopt;
  }

 private:
  static constexpr Duration kShortest = 500ms;
  static constexpr Duration kLongest = 32s;

  Bytes level_ = 0;
  Duration span_{};
  Instant lapses_at_ = Instant::min();
};

}  // namespace oversub
