#include "gpu/managed/steering.h"

#include <algorithm>

namespace oversub::managed {

void Steering::set_capacity(Bytes capacity) {
  capacity_ = capacity;
  forecaster_.set_capacity(std::max(capacity, kGranule));
}

void Steering::add(Extent allocation, Bytes piece_size) {
  blocks_[allocation.address] = {allocation.size};
  allocated_ += allocation.size;
  for (CUdeviceptr start = allocation.address; start < allocation.end(); start += piece_size) {
    Piece& piece = pieces_[start];
    piece = {{start, std::min<Bytes>(piece_size, allocation.end() - start)}, allocation.size};
    forecaster_.introduce(piece.history, piece.extent.size);
  }
}

void Steering::remove(CUdeviceptr base) {
  const auto block = blocks_.extract(base);
  if (!block) return;
  const Extent whole{base, block.mapped().size};
  for (const Piece& piece : pieces_of(whole)) {
    if (piece.place == Tier::kDevice) on_device_ -= piece.extent.size;
    if (piece.place == Tier::kHost) on_host_ -= piece.extent.size;
    if (piece.keeps > 0) kept_ -= piece.extent.size;
  }
  pieces_.erase(pieces_.find(base), pieces_.lower_bound(whole.end()));
  allocated_ -= whole.size;
}

std::optional<Extent> Steering::allocation_at(CUdeviceptr address) const {
  const auto next = blocks_.upper_bound(address);
  if (next == blocks_.begin()) return std::nullopt;
  const Extent whole{std::prev(next)->first, std::prev(next)->second.size};
  return address <= whole.end() ? std::optional(whole) : std::nullopt;
}

// Sparse uses go over the bus until they have cost as much as a move would.
bool Steering::is_dense(const Operand& operand) {
  const auto block = blocks_.find(operand.extent.address);
  if (!operand.is_sparse() || allocated_ <= capacity_ || block == blocks_.end()) {
    return true;
  }
  Bytes& touched = block->second.touched;
  if ((touched += operand.touched) < operand.extent.size / 4) return false;
  touched = 0;
  return true;
}

Steering::Wants Steering::observe(std::span<const Operand> operands) {
  Wants wants{++calls_};
  std::vector<Piece*> named;
  Bytes bytes = 0;
  for (const Operand& operand : operands) {
    const bool dense = is_dense(operand);
    if (!dense) forecaster_.pass(operand.touched);
    for (Piece& piece : pieces_of(operand.extent)) {
      // A copy of a few bytes is no reason to move all that is around them.
      const Bytes covered = std::min(piece.extent.end(), operand.extent.end()) -
                            std::max(piece.extent.address, operand.extent.address);
      if (covered < piece.extent.size / 4) continue;
      if (!dense) {
        forecaster_.touch(piece.history, operand.extent.size / operand.touched);
        wants.sparse.push_back(piece.extent.address);
      } else if (std::exchange(piece.named_by, calls_) != calls_) {
        piece.fetched_early = piece.expelled = false;
        named.push_back(&piece);
        wants.dense.push_back(piece.extent.address);
        bytes += piece.extent.size;
        if (piece.place != Tier::kDevice) wants.absent += piece.extent.size;
      }
    }
  }
  const bool time_moved = forecaster_.observe(nullptr, [&](auto visit) {
    for (Piece* piece : named) visit(piece->history, piece->extent.size);
  });
  if (time_moved) named_since_look_ += bytes;
  return wants;
}

Steering::Wants Steering::ask(Extent range) {
  Wants wants{++calls_};
  for (Piece& piece : pieces_of(range)) {
    piece.named_by = calls_;
    wants.dense.push_back(piece.extent.address);
    if (piece.place != Tier::kDevice) wants.absent += piece.extent.size;
  }
  return wants;
}

bool Steering::must_evict(const Wants& wants) const { return wants.absent > room(); }

bool Steering::should_look_ahead() {
  if (on_host_ == 0 || named_since_look_ < capacity_ / 64) return false;
  named_since_look_ = 0;
  return !due().empty();
}

// What is fetched early is lost to the part of a loop that stays, so it is a small share of the
// GPU.
std::vector<Steering::Ranked> Steering::due() {
  Bytes early = 0;
  std::vector<Ranked> ranked;
  for (auto& [address, piece] : pieces_) {
    const bool away =
        piece.place == Tier::kHost && piece.advice != Advice::kOverBus && !piece.expelled;
    if (!away && !piece.fetched_early) continue;
    const Forecast forecast = forecaster_.forecast(piece.history);
    if (!forecast.expected) continue;
    if (!away) early += piece.extent.size;
    if (away && forecast.distance <= capacity_ / 2) ranked.push_back({forecast.distance, &piece});
  }
  std::ranges::stable_sort(ranked, {}, &Ranked::distance);
  std::size_t count = 0;
  while (count < ranked.size() && early < capacity_ / 8)
    early += ranked[count++].piece->extent.size;
  ranked.resize(count);
  return ranked;
}

std::vector<Steering::Ranked> Steering::victims(std::uint64_t spared_from) {
  std::vector<Ranked> ranked;
  for (auto& [address, piece] : pieces_) {
    if (piece.place != Tier::kDevice || piece.keeps > 0 || piece.named_by >= spared_from) continue;
    ranked.push_back({forecaster_.forecast(piece.history).distance, &piece});
  }
  std::ranges::stable_sort(ranked, {}, &Ranked::distance);
  return ranked;
}

bool Steering::make_room(Plan& plan, std::vector<Ranked>& victims, Bytes size, Bytes nearest) {
  std::size_t first = victims.size();
  for (Bytes freed = 0; on_device_ + size > capacity_ + freed;) {
    if (first == 0 || victims[--first].distance < nearest) return false;
    freed += victims[first].piece->extent.size;
  }
  for (; victims.size() > first; victims.pop_back()) send(plan, *victims.back().piece, Tier::kHost);
  return true;
}

void Steering::send(Plan& plan, Piece& piece, Tier to) {
  const Tier from = std::exchange(piece.place, to);
  if (from != Tier::kNone) (from == Tier::kDevice ? on_device_ : on_host_) -= piece.extent.size;
  (to == Tier::kDevice ? on_device_ : on_host_) += piece.extent.size;
  if (to == Tier::kDevice) {
    plan.to_device.push_back(&piece);
    if (from == Tier::kHost) plan.bytes_from_host += piece.extent.size;
  } else if (from == Tier::kDevice) {
    plan.to_host.push_back(&piece);
  }
  piece.fetched_early = false;
}

void Steering::leave_on_host(Plan& plan, Piece& piece) {
  send(plan, piece, Tier::kHost);
  plan.over_bus.push_back(&piece);
}

Plan Steering::serve(const Wants& wants) {
  const auto absent_of = [&](const std::vector<CUdeviceptr>& addresses) {
    std::vector<Piece*> absent;
    for (const CUdeviceptr address : addresses) {
      const auto found = pieces_.find(address);
      if (found == pieces_.end() || found->second.place == Tier::kDevice) continue;
      absent.push_back(&found->second);
    }
    return absent;
  };
  Plan plan;
  std::vector<Piece*> absent = absent_of(wants.dense);
  // If not all of them fit, small operands are the likelier to be read many times.
  std::ranges::stable_sort(absent, {}, &Piece::allocation_size);
  std::vector<Ranked> ranked = must_evict(wants) ? victims(wants.call) : std::vector<Ranked>();
  for (Piece* piece : absent) {
    make_room(plan, ranked, piece->extent.size, 0) ? send(plan, *piece, Tier::kDevice)
                                                   : leave_on_host(plan, *piece);
  }
  for (Piece* piece : absent_of(wants.sparse)) leave_on_host(plan, *piece);
  return plan;
}

Plan Steering::look_ahead(std::uint64_t call) {
  Plan plan;
  std::vector<Ranked> ranked = victims(call);
  for (const auto& [distance, piece] : due()) {
    if (!make_room(plan, ranked, piece->extent.size, distance + capacity_ / 2)) break;
    send(plan, *piece, Tier::kDevice);
    piece->fetched_early = true;
  }
  return plan;
}

Plan Steering::fill(Extent range, bool for_good) {
  Plan plan;
  for (Piece& piece : pieces_of(range)) {
    if (piece.extent.size <= room()) {
      send(plan, piece, Tier::kDevice);
    } else if (for_good) {
      leave_on_host(plan, piece);
    }
  }
  return plan;
}

Plan Steering::expel(Extent range) {
  Plan plan;
  for (Piece& piece : pieces_of(range)) {
    if (piece.keeps > 0) continue;
    piece.expelled = true;
    if (piece.place != Tier::kDevice) plan.strays.push_back(&piece);
    send(plan, piece, Tier::kHost);
  }
  return plan;
}

Plan Steering::shrink() {
  Plan plan;
  if (on_device_ <= capacity_) return plan;
  std::vector<Ranked> ranked = victims(calls_ + 1);
  for (; on_device_ > capacity_ && !ranked.empty(); ranked.pop_back()) {
    send(plan, *ranked.back().piece, Tier::kHost);
  }
  return plan;
}

void Steering::keep(Extent range) {
  for (Piece& piece : pieces_of(range)) {
    const bool fits =
        piece.place == Tier::kDevice && kept_ + piece.extent.size <= capacity_ / 4 * 3;
    if ((piece.keeps > 0 || fits) && piece.keeps++ == 0) kept_ += piece.extent.size;
  }
}

void Steering::unkeep(Extent range) {
  for (Piece& piece : pieces_of(range)) {
    if (piece.keeps > 0 && --piece.keeps == 0) kept_ -= piece.extent.size;
  }
}

}  // namespace oversub::managed
