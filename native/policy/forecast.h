#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/bytes.h"

// Predicts when each piece of memory is needed next. Pure: uses in, distances out.
//
// Time is counted in bytes named, so a distance says how much other data passes first. Each piece
// learns the repeating pattern in its own idle gaps. That needs no two steps of a loop to be alike,
// so temporaries whose addresses change from step to step do not disturb it.
namespace oversub {

struct Forecast {
  Bytes distance;
  // A pattern says so, and it is worth fetching ahead. Otherwise the distance is an average.
  bool expected;
};

class UseHistory {
 private:
  friend class Forecaster;
  static constexpr int kGaps = 32;

  Bytes last_use_ = 0;
  Bytes last_touch_ = 0;
  Bytes next_gap_ = 0;  // 0 if the gaps show no pattern.
  Bytes mean_gap_ = 0;
  bool used_ = false;
  bool filled_ = false;                // Its present contents have had their first use.
  std::uint8_t streams_to_trust_ = 1;  // Lone passes that must come before it counts as streamed.
  std::uint8_t streak_ = 0;            // Predictions in a row that came true.
  std::uint8_t count_ = 0;
  std::array<float, kGaps> gaps_{};  // Newest first.
};

class Forecaster {
 public:
  // The size of the fastest tier, which sets the scale of what counts as "soon".
  void set_capacity(Bytes capacity) { capacity_ = capacity; }

  Bytes now() const { return now_; }
  // Whether so much other data has passed since `then` that a guess made at that time is void.
  bool is_long_past(Bytes then) const { return now_ - then > 4 * capacity_; }

  // Time passes, so that among pieces that have not been seen in use, the older seem colder.
  void introduce(UseHistory& history, Bytes size) { history.last_use_ = now_ += size / 64; }

  // One call of the program. `for_each(visit)` calls `visit(history, size)` for each piece named.
  // Returns whether time moved, which it does not while the same few pieces are named over again.
  template <class ForEach>
  bool observe(ForEach for_each) {
    const Bytes before = now_;
    for_each([&](const UseHistory& history, Bytes size) {
      if (!history.used_ || !is_hot(history, before)) now_ += size;
    });
    const Bytes first_gap = first_gap_;
    for_each([&](UseHistory& history, Bytes size) {
      if (history.used_ && !is_hot(history, before)) learn(history, size, first_gap);
      history.used_ = true;
      history.last_use_ = now_;
    });
    return now_ != before;
  }

  // A call that touches only so many bytes of a piece. That keeps it warm, and teaches nothing.
  void pass(Bytes touched) { now_ += touched; }
  void touch(UseHistory& history) const { history.last_touch_ = now_; }

  // It is about to hold another array. Its rhythm of use is likely to go on.
  static void renew(UseHistory& history) { history.filled_ = false; }
  static bool is_unfilled(const UseHistory& history) { return !history.filled_; }
  // Before `observe`: whether this use is a single pass, which the bus would serve as well.
  void note_kind(UseHistory& history, bool single_pass) const;
  // For a piece whose recent uses were all lone passes: how far off the next use of other data must
  // be for this piece to deserve its place. Otherwise nothing.
  std::optional<Bytes> stream_horizon(const UseHistory& history) const;

  Forecast forecast(const UseHistory& history) const;

 private:
  // Gaps this short never justify a move, so uses within one count as a single use.
  Bytes burst() const { return capacity_ / 16; }
  bool is_hot(const UseHistory& history, Bytes at) const {
    return at - history.last_use_ <= burst();
  }
  Bytes tolerance(Bytes gap) const { return gap / 8 + burst() / 2; }
  bool alike(Bytes a, Bytes b) const;
  void learn(UseHistory& history, Bytes size, Bytes first_gap);
  Bytes continue_pattern(const UseHistory& history) const;

  Bytes capacity_ = kGiB;
  Bytes now_ = 0;
  // The latest gap between a first and a second use: the guess for pieces used only once.
  Bytes first_gap_ = 0;
  // The recent share of bytes that came when predicted.
  double accuracy_ = 1;
};

}  // namespace oversub
