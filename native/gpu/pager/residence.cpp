#include "gpu/pager/residence.h"

#include <numeric>
#include <utility>

#include "base/notice.h"

namespace oversub {
namespace {

static_assert(std::accumulate(kLaneDepth.begin(), kLaneDepth.end(), 0) == kMaxMoves);

Lane lane_of(Action action) {
  switch (action) {
    case Action::kPageIn:
      return Lane::kInbound;
    case Action::kPageOut:
      return Lane::kOutbound;
    case Action::kSpillOut:
      return Lane::kDiskWrite;
    case Action::kSpillIn:
      return Lane::kDiskRead;
    default:
      return Lane::kRemap;
  }
}

Tier destination_of(const Move& move) {
  switch (move.action) {
    case Action::kMap:
    case Action::kUnmap:
      return move.chunk->home;
    case Action::kDrop:
      return Tier::kNone;
    case Action::kPageOut:
      return Tier::kHost;
    case Action::kSpillOut:
      return Tier::kSpill;
    default:
      return move.target->tier();
  }
}

}  // namespace

Residence::Residence(Table& table, const Gpu& gpu, Account& device_account, Account& host_account,
                     SpillFile& spill)
    : table_(table),
      maps_host_(gpu.maps_host()),
      device_(gpu, Tier::kDevice, device_account),
      host_(gpu, Tier::kHost, host_account),
      spill_(spill) {}

Bytes Residence::available(Tier tier) const {
  return pool(tier).available() + (tier == Tier::kHost ? shadow_bytes_ : 0);
}

FramePtr Residence::claim(Tier tier, Bytes size) {
  if (tier == Tier::kDevice) return device_.claim(size);
  // From cheapest to dearest: a useful shadow costs one copy, and a new frame as much as twenty,
  // but only once.
  FramePtr frame;
  if ((frame = host_.reuse(size)) || (frame = take_shadow(size, true)) ||
      (frame = host_.grow(size)) || (frame = take_shadow(size, false))) {
    return frame;
  }
  // A chunk of this size that is on its way to the GPU is about to leave a frame behind.
  if (available(tier) < size || sizes_inbound_.contains(size)) return nullptr;
  drop_shadows(excess(size, host_.available()));
  return host_.claim(size);
}

bool Residence::has_spare_host_frame(Bytes size) const {
  return host_.has_cached(size) || sizes_of_stale_shadows_.contains(size);
}

FramePtr Residence::take_shadow(Bytes size, bool only_stale) {
  for (Chunk* chunk : shadows_) {
    if (chunk->size != size || (only_stale && !chunk->rewritten)) continue;
    unlist_shadow(*chunk);
    return take_host_frame(*chunk);
  }
  return nullptr;
}

void Residence::drop_shadows(Bytes bytes) {
  while (bytes > 0 && !shadows_.empty()) {
    Chunk& chunk = *shadows_.front();
    bytes = excess(bytes, chunk.size);
    unlist_shadow(chunk);
    host_.put(take_host_frame(chunk));
  }
}

void Residence::add_shadow(Chunk& chunk) {
  chunk.shadow_entry = shadows_.insert(shadows_.end(), &chunk);
  shadow_bytes_ += chunk.size;
  if (chunk.rewritten) sizes_of_stale_shadows_.insert(chunk.size);
}

void Residence::unlist_shadow(Chunk& chunk) {
  shadows_.erase(chunk.shadow_entry);
  shadow_bytes_ -= chunk.size;
  if (chunk.rewritten) sizes_of_stale_shadows_.erase(sizes_of_stale_shadows_.find(chunk.size));
}

FramePtr Residence::take_host_frame(Chunk& chunk) {
  chunk.host_digest.reset();
  return std::move(chunk.host);
}

void Residence::drop_file_copy(Chunk& chunk) {
  spill_.give(chunk.blocks);
  chunk.spill_digest.reset();
}

bool Residence::find_spill_room(const Chunk& chunk) {
  const auto fits = [&] { return spill_.sure_room() >= spill_promised_ + chunk.size; };
  if (!chunk.blocks.empty() || fits()) return true;
  if (spill_.used() <= bytes_in(Tier::kSpill)) return false;
  table_.for_each_chunk([&](Chunk& other) {
    if (other.home != Tier::kSpill && !other.moving && !fits()) drop_file_copy(other);
  });
  return fits();
}

bool Residence::is_open(Lane lane) const {
  const bool on_bus = lane == Lane::kInbound || lane == Lane::kOutbound;
  const LinkSpeed& link = lane == Lane::kInbound ? inbound_ : outbound_;
  const Bytes enough = kLargeCopy + link.bytes_in(kTimeToPrepare);
  // What is on its way is lost to a small budget.
  if (on_bus && in_lane_[index(lane)] >= 2 &&
      bytes_in_lane_[index(lane)] >= std::min(enough, device_.capacity() / 12))
    return false;
  if (lane == Lane::kDiskRead && in_lane_[index(lane)] >= 3 &&
      bytes_in_lane_[index(lane)] >= kEnoughOnTheDisk)
    return false;
  const Instant reopens = reopens_[index(lane)];
  return in_lane_[index(lane)] < kLaneDepth[index(lane)] &&
         (reopens == Instant{} || Clock::now() >= reopens);
}

int Residence::moves_under_way() const {
  return std::accumulate(in_lane_.begin(), in_lane_.end(), 0);
}

void Residence::count_in_flight(const Move& move, int sign) {
  const Chunk& chunk = *move.chunk;
  const Bytes change = sign * chunk.size;
  in_lane_[index(lane_of(move.action))] += sign;
  bytes_in_lane_[index(lane_of(move.action))] += change;
  if (chunk.heading != chunk.home) being_freed_[index(chunk.home)] += change;
  if (move.action == Action::kSpillOut && chunk.blocks.empty()) spill_promised_ += change;
  if (move.action != Action::kPageIn) return;
  if (sign > 0) {
    sizes_inbound_.insert(chunk.size);
  } else {
    sizes_inbound_.erase(sizes_inbound_.find(chunk.size));
  }
}

void Residence::start(Action action, Chunk& chunk, FramePtr target) {
  Move& move = queue_.emplace_back(Move{action, &chunk, std::move(target)});
  // Only the shadows of resting chunks can be taken.
  if (chunk.home == Tier::kDevice && chunk.host) unlist_shadow(chunk);
  chunk.moving = true;
  chunk.heading = destination_of(move);
  count_in_flight(move, +1);
  table_.publish_state(*chunk.owner);
}

Move Residence::next() {
  Move move = std::move(queue_.front());
  queue_.pop_front();
  return move;
}

void Residence::finish(Move& move) {
  Chunk& chunk = *move.chunk;
  count_in_flight(move, -1);
  chunk.mapped = move.mapped;
  if (move.cancelled) {
    if (move.target) pool(move.target->tier()).put(std::move(move.target));
  } else {
    move.error.empty() ? commit(move) : abandon(move);
  }
  chunk.moving = false;
  chunk.heading = chunk.home;
  // The program can write to a host frame that is mapped for it.
  if (chunk.home == Tier::kHost && chunk.mapped) chunk.host_digest.reset();
  if (chunk.home == Tier::kDevice && chunk.host) {
    chunk.host_digest ? add_shadow(chunk) : host_.put(take_host_frame(chunk));
  }
  if (move.action == Action::kDrop && move.error.empty() && !move.cancelled) clear(chunk);
  table_.publish_state(*chunk.owner);
}

void Residence::commit(Move& move) {
  Chunk& chunk = *move.chunk;
  const Bytes copied = move.copied;
  ++moves_done_;
  if (lane_of(move.action) != Lane::kRemap) last_transfer_ = Clock::now();
  if (move.target) {
    (move.target->tier() == Tier::kDevice ? chunk.device : chunk.host) = std::move(move.target);
  }
  switch (move.action) {
    case Action::kPageIn:
      traffic_.to_device += copied;
      inbound_.note(copied, move.transfer_end - move.transfer_start);
      break;
    case Action::kPageOut:
      traffic_.to_host += copied;
      outbound_.note(copied, move.transfer_end - move.transfer_start);
      chunk.rewritten = chunk.last_digest && chunk.last_digest != move.digest;
      chunk.host_digest = chunk.last_digest = move.digest;
      if (!chunk.is_mostly_in_file(*move.digest)) drop_file_copy(chunk);
      device_.put(std::move(chunk.device));
      break;
    case Action::kSpillOut:
      traffic_.to_spill += copied;
      if (chunk.blocks.empty()) chunk.blocks = std::move(move.blocks);
      chunk.spill_digest = chunk.last_digest = move.digest;
      host_.put(take_host_frame(chunk));
      break;
    case Action::kSpillIn:
      traffic_.from_spill += copied;
      chunk.host_digest = chunk.spill_digest;
      break;
    default:
      break;
  }
  if (move.action != Action::kDrop) set_home(chunk, chunk.heading);
}

void Residence::abandon(Move& move) {
  Chunk& chunk = *move.chunk;
  const Lane lane = lane_of(move.action);
  reopens_[index(lane)] = Clock::now() + (lane == Lane::kDiskWrite ? 200ms : 10ms);
  if (!move.out_of_memory && alerted_.insert(move.error).second) alert(move.error);
  last_error_ = move.error;

  if (move.target) pool(move.target->tier()).put(std::move(move.target));
  // A copy that was being overwritten is neither the old bytes nor the new.
  if (move.copied && move.action == Action::kPageOut) chunk.host_digest.reset();
  if (move.copied && move.action == Action::kSpillOut) {
    spill_.give(move.blocks);
    drop_file_copy(chunk);
  }
}

void Residence::set_home(Chunk& chunk, Tier tier) {
  homed_[index(chunk.home)] -= chunk.size;
  homed_[index(tier)] += chunk.size;
  chunk.home = chunk.heading = tier;
  if (announced_[index(tier)] || announced_[index(tier)].exchange(true)) return;
  if (tier == Tier::kHost) {
    notice(std::string("spilling GPU data to host memory") +
           (maps_host_ ? ""
                       : ", where this driver does not let kernels use it (see `oversub doctor`)"));
  }
  if (tier == Tier::kSpill) notice("spilling GPU data to disk, in " + spill_.folder());
}

void Residence::enter(Chunk& chunk, FramePtr mapped_frame) {
  allocated_ += chunk.size;
  homed_[index(Tier::kNone)] += chunk.size;
  if (!mapped_frame) return;
  set_home(chunk, mapped_frame->tier());
  (chunk.home == Tier::kDevice ? chunk.device : chunk.host) = std::move(mapped_frame);
  chunk.mapped = true;
}

void Residence::clear(Chunk& chunk) {
  if (chunk.home == Tier::kDevice && chunk.host) unlist_shadow(chunk);
  device_.put(std::move(chunk.device));
  host_.put(take_host_frame(chunk));
  drop_file_copy(chunk);
  set_home(chunk, Tier::kNone);
}

void Residence::leave(Chunk& chunk) {
  clear(chunk);
  homed_[index(Tier::kNone)] -= chunk.size;
  allocated_ -= chunk.size;
}

}  // namespace oversub
