#include "policy/forecast.h"

#include <utility>

namespace oversub {
namespace {

// With so many equal gaps in a row, a piece has a rhythm of its own, whatever the others do.
constexpr int kEqualGapsToTrust = 2;
constexpr int kStreamsToTrust = 3;
// Random gaps vary, and data that is used as often must not look much colder by chance.
constexpr int kColderBy = 6;
// However little is touched, the bus adds its latency.
constexpr Bytes kMostSparsity = 64;

}  // namespace

void Forecaster::set_capacity(Bytes capacity) {
  capacity_ = capacity;
  loop_.set_patience(burst());
}

bool Forecaster::is_settled() const {
  const Loop::Candidate* loop = loop_.leader();
  return loop && now_ - loop->proposed_at > loop->lag;
}

bool Forecaster::is_temporary(const UseHistory& history) const {
  return history.is_free_ || (loop_.leader() && now_ - history.filled_at_ < loop_.leader()->lag &&
                              history.filled_at_ > 0);
}

void Forecaster::judge_birth(const UseHistory& history, const Use& use, Bytes size) {
  if (!loop_.leader()) return;
  const Position then = now_ - loop_.leader()->lag;
  if (!history.uses_.reaches_back_to(then)) return;
  const Use* precedent = history.uses_.at(then);
  const bool is_same = precedent && precedent->kernel == use.kernel &&
                       std::abs(precedent->begin - then) <= tolerance(0);
  exactness_ += (is_same - exactness_) * std::min(1.0, 1.0 * size / capacity_);
}

void Forecaster::begin_use(UseHistory& history, Bytes size, const void* kernel) {
  const bool is_first = history.uses_.empty();
  const Position gap = is_first ? capacity_ : now_ - history.last_use_;
  const Use use{now_, now_, 0,
                static_cast<std::uint32_t>(std::min<Position>(tolerance(gap) >> 10, UINT32_MAX)),
                static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(kernel))};
  if (!is_first) {
    const std::uint64_t leader = loop_.leader() ? loop_.leader()->id : 0;
    if (history.is_free_) judge_birth(history, use, size);
    const auto foreseen = loop_.observe(history.uses_, use, size, history.filled_at_);
    if (foreseen) accuracy_ += (*foreseen - accuracy_) * std::min(1.0, size / (4.0 * capacity_));
    history.surprised_ = foreseen == false ? leader : 0;

    const bool is_equal = std::abs(gap - history.last_gap_) <= tolerance(history.last_gap_);
    history.equal_gaps_ = is_equal ? std::min(history.equal_gaps_ + 1, kEqualGapsToTrust) : 0;
    history.mean_gap_ = history.mean_gap_ == 0 ? gap : (7 * history.mean_gap_ + gap) / 8;
    history.last_gap_ = gap;
    if (gap > Position(capacity_) && !history.is_free_) {
      history.waited_from_ = history.last_use_, history.waited_ = gap;
      history.waits_ = std::min(history.waits_ + 1, 2);
    }
  }
  history.uses_.add(use);
  history.precedent_.candidate = 0;
}

void Forecaster::retire(UseHistory& history, Bytes size) {
  history.uses_.note_freed(now_), history.is_free_ = true;
  if (std::exchange(history.waits_, 0) == 1)
    returns_.observe(history.waited_from_, history.waited_, std::min(1.0, 1.0 * size / capacity_));
}

void Forecaster::touch(UseHistory& history, Bytes sparsity) const {
  const Position gap = now_ - std::max(history.last_touch_, history.last_use_);
  history.touch_gap_ = (3 * history.touch_gap_ + gap) / 4;
  history.last_touch_ = now_;
  history.sparsity_ = std::min(sparsity, kMostSparsity);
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
  if (history.streams_to_trust_ > 0 || history.mean_gap_ == 0) return std::nullopt;
  return kColderBy * history.mean_gap_;
}

std::optional<Forecast> Forecaster::by_loop(const UseHistory& history) const {
  const Loop::Candidate* loop = loop_.leader();
  if (!loop || accuracy_ < 0.5 || history.surprised_ == loop->id) return std::nullopt;
  if (!is_exact() && is_temporary(history)) return std::nullopt;
  const Position then = now_ - loop->lag;
  auto& [candidate, latest, next] = history.precedent_;
  const auto is_left_out = [&](const Use& use) { return use.end + use.tolerance() < then; };
  if (std::exchange(candidate, loop->id) != loop->id || (next && is_left_out(*next))) {
    const Uses& uses = history.uses_;
    auto later = uses.after(uses.end()[-1].begin - loop->lag);
    latest = later != uses.begin() ? std::optional(later[-1]) : std::nullopt;
    later = std::find_if_not(later, uses.end(), is_left_out);
    next = later != uses.end() && uses.reaches_back_to(then) ? std::optional(*later) : std::nullopt;
  }
  if (latest && then <= latest->end) return Forecast{0, true};
  if (!next) return std::nullopt;
  const auto until = [&](Position event) -> Bytes { return std::max<Position>(event - then, 0); };
  Forecast forecast{until(next->begin), true};
  if (is_exact() && latest && latest->freed > 0 && then <= latest->freed + latest->tolerance())
    forecast.life = until(latest->freed);
  return forecast;
}

std::optional<Forecast> Forecaster::by_return_order(const UseHistory& history) const {
  const Position idle = now_ - history.last_use_;
  const auto wait = returns_.wait();
  // What is new may be about to be used again.
  if (!wait || history.is_free_ || history.waits_ > 0 || idle < Position(capacity_ / 2) ||
      idle > *wait + tolerance(*wait))
    return std::nullopt;
  return Forecast{excess(*wait, idle), true};
}

Forecast Forecaster::forecast(const UseHistory& history) const {
  const Position idle = now_ - history.last_use_;
  const Position untouched =
      std::min(idle, std::max(now_ - history.last_touch_, history.touch_gap_) * history.sparsity_);
  if (history.uses_.empty()) return {static_cast<Bytes>(untouched), false};
  if (const auto repeated = by_loop(history)) return *repeated;
  if (const auto queued = by_return_order(history)) return *queued;
  // A backward pass wants its oldest activations last.
  if (is_hot(history, now_) || is_temporary(history)) return {static_cast<Bytes>(untouched), false};

  const Position gap = history.last_gap_;
  if (history.equal_gaps_ == kEqualGapsToTrust && idle <= gap + tolerance(gap))
    return {excess(gap, idle), true};
  // With no pattern, the past rate is the best guess, and it fades while the piece lies idle.
  return {static_cast<Bytes>(untouched < idle ? untouched : std::max(history.mean_gap_, idle)),
          false};
}

}  // namespace oversub
