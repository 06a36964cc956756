#include "policy/forecast.h"

#include <algorithm>
#include <utility>

namespace oversub {
namespace {

// A piece with this streak is trusted even while the program as a whole is unpredictable.
constexpr int kTrustedStreak = 4;
constexpr int kStreamsToTrust = 3;
// Random gaps vary, and data that is used as often must not look much colder by chance.
constexpr int kColderBy = 6;

}  // namespace

bool Forecaster::alike(Bytes a, Bytes b) const {
  const auto [low, high] = std::minmax(a, b);
  return high - low <= tolerance(low);
}

void Forecaster::learn(UseHistory& history, Bytes size, Bytes first_gap) {
  const Bytes gap = now_ - history.last_use_;
  const bool first = history.count_ == 0;
  const Bytes predicted = first ? first_gap : history.next_gap_;
  if (predicted > 0) {
    const bool hit = alike(gap, predicted);
    accuracy_ += (hit - accuracy_) * std::min(1.0, size / (4.0 * capacity_));
    history.streak_ = hit ? std::min(history.streak_ + 1, kTrustedStreak) : 0;
  }
  if (first) first_gap_ = gap;

  std::shift_right(history.gaps_.begin(), history.gaps_.end(), 1);
  history.gaps_[0] = static_cast<float>(gap);
  history.count_ = std::min(history.count_ + 1, UseHistory::kGaps);
  history.mean_gap_ = first ? gap : (7 * history.mean_gap_ + gap) / 8;
  history.next_gap_ = first ? gap : continue_pattern(history);
}

// Finds the period under which the newest gaps repeat for longest, and gives the gap that follows.
Bytes Forecaster::continue_pattern(const UseHistory& history) const {
  const auto gap = [&](int age) { return static_cast<Bytes>(history.gaps_[age]); };
  int longest = 0;
  Bytes next = 0;
  for (int period = 1; period + longest < history.count_; ++period) {
    int matched = 0;
    while (matched + period < history.count_ && alike(gap(matched), gap(matched + period))) {
      ++matched;
    }
    if (matched > longest) {
      longest = matched;
      next = gap(period - 1);
    }
  }
  return next;
}

void Forecaster::note_kind(UseHistory& history, bool single_pass) const {
  std::uint8_t& remaining = history.streams_to_trust_;
  if (!std::exchange(history.filled_, true))
    return;  // How it is filled says nothing of how it will be used.
  if (!single_pass || is_hot(history, now_)) {
    remaining = kStreamsToTrust;
  } else if (remaining > 0) {
    --remaining;
  }
}

std::optional<Bytes> Forecaster::stream_horizon(const UseHistory& history) const {
  if (history.streams_to_trust_ > 0 || history.count_ == 0) return std::nullopt;
  return kColderBy * history.mean_gap_;
}

Forecast Forecaster::forecast(const UseHistory& history) const {
  const Bytes idle = now_ - history.last_use_;
  const Bytes untouched = now_ - std::max(history.last_use_, history.last_touch_);
  if (!history.used_ || is_hot(history, now_)) return {untouched, false};

  const Bytes gap = history.count_ == 0 ? first_gap_ : history.next_gap_;
  const bool trusted = accuracy_ >= 0.5 || history.streak_ >= kTrustedStreak;
  if (gap > 0 && trusted && idle <= gap + tolerance(gap)) return {excess(gap, idle), true};
  // With no pattern, the past rate is the best guess, and it fades while the piece lies idle.
  return {untouched < idle ? untouched : std::max(history.mean_gap_, idle), false};
}

}  // namespace oversub
