#pragma once

#include <optional>

#include "policy/loop.h"
#include "policy/return_order.h"

// Predicts when each piece of memory is needed next. Pure: uses in, distances out.
//
// Programs loop, so the last step says what this one will do. A piece that does not follow the
// loop, such as a temporary that has changed its address, is predicted from its own past.
namespace oversub {

struct Forecast {
  Bytes distance;
  // A pattern says so, and it is worth fetching ahead. Otherwise the distance is an average.
  bool expected;
  // If its contents are expected to be given up before then: how soon.
  std::optional<Bytes> life;
};

class UseHistory {
 private:
  friend class Forecaster;

  Uses uses_;
  Position last_use_ = 0;
  Position last_touch_ = 0;
  Position touch_gap_ = 0;
  Position sparsity_ = 1;
  Position filled_at_ = 0;
  Position last_gap_ = 0;
  // The latest long wait of its present contents, and how many they have had.
  Position waited_from_ = 0;
  Position waited_ = 0;
  int waits_ = 0;
  Position mean_gap_ = 0;
  std::uint64_t surprised_ = 0;        // The candidate that failed to foresee its latest use.
  bool is_free_ = false;               // It has not been used since its array was given up.
  bool filled_ = false;                // Its present contents have had their first use.
  std::uint8_t streams_to_trust_ = 1;  // Lone passes that must come before it counts as streamed.
  std::uint8_t equal_gaps_ = 0;        // In a row.

  // What it did in the last step at this point, by one candidate, until it is used again.
  struct Precedent {
    std::uint64_t candidate = 0;
    std::optional<Use> latest;
    std::optional<Use> next;
  } mutable precedent_;
};

class Forecaster {
 public:
  Forecaster() { set_capacity(kGiB); }
  // The size of the fastest tier, which sets the scale of what counts as "soon".
  void set_capacity(Bytes capacity);

  Bytes now() const { return now_; }
  // Whether so much other data has passed since `then` that a guess made at that time is void.
  bool is_long_past(Bytes then) const { return now_ - then > 4 * capacity_; }

  // Time passes, so that among pieces that have not been seen in use, the older seem colder.
  void introduce(UseHistory& history, Bytes size) { history.last_use_ = now_ += size / 64; }

  // One call of the program. `for_each(visit)` calls `visit(history, size)` for each piece named.
  // Returns whether time moved, which it does not while the same few pieces are named over again.
  template <class ForEach>
  bool observe(const void* kernel, ForEach for_each) {
    const Position before = now_;
    for_each([&](const UseHistory& history, Bytes size) {
      if (!is_hot(history, before)) now_ += size;
    });
    for_each([&](UseHistory& history, Bytes size) {
      is_hot(history, before) ? history.uses_.extend_to(now_) : begin_use(history, size, kernel);
      history.last_use_ = now_;
      history.is_free_ = false;
    });
    return now_ != before;
  }

  // A call that touches only so many bytes, one in `sparsity` of each piece that it names. It takes
  // that many such calls to make a piece's room worth as much as one use would.
  void pass(Bytes touched) { now_ += touched; }
  void touch(UseHistory& history, Bytes sparsity) const;

  // Its array has been given up.
  void retire(UseHistory& history, Bytes size);
  // It is about to hold another array. Its rhythm of use is likely to go on.
  void renew(UseHistory& history) const { history.filled_ = false, history.filled_at_ = now_ + 1; }
  static bool is_unfilled(const UseHistory& history) { return !history.filled_; }
  // Before `observe`: whether this use is a single pass, which the bus would serve as well.
  void note_kind(UseHistory& history, bool single_pass) const;
  // For a piece whose recent uses were all lone passes: how far off the next use of other data must
  // be for this piece to deserve its place. Otherwise nothing.
  std::optional<Bytes> stream_horizon(const UseHistory& history) const;

  Forecast forecast(const UseHistory& history) const;
  // Whether the program has gone round its present loop once since that was found.
  bool is_settled() const;
  // Whether temporaries too have the addresses and sizes that they had in the last step.
  bool is_exact() const { return exactness_ >= 0.5; }

 private:
  // Gaps this short never justify a move, so calls within one count as a single use.
  Position burst() const { return capacity_ / 16; }
  bool is_hot(const UseHistory& history, Position at) const {
    return !history.uses_.empty() && at - history.last_use_ <= burst();
  }
  Position tolerance(Position gap) const { return gap / 8 + burst() / 2; }
  bool is_temporary(const UseHistory& history) const;
  void judge_birth(const UseHistory& history, const Use& use, Bytes size);
  void begin_use(UseHistory& history, Bytes size, const void* kernel);
  std::optional<Forecast> by_loop(const UseHistory& history) const;
  std::optional<Forecast> by_return_order(const UseHistory& history) const;

  Bytes capacity_ = 0;
  Position now_ = 0;
  Loop loop_;
  ReturnOrder returns_;
  // The recent share of bytes that came when the loop said.
  double accuracy_ = 1;
  // The same for new arrays, with little tolerance: one may come near another by chance.
  double exactness_ = 1;
};

}  // namespace oversub
