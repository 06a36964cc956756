#include "gpu/pager/planner.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

namespace oversub {
namespace {

constexpr Bytes kNever = std::numeric_limits<Bytes>::max();
// Mapping a host chunk costs as much as copying it, so it waits until the links are quiet.
constexpr Duration kSettleAfter = 250ms;
// A kernel that holds a victim for longer than this is slower than the bus.
constexpr Duration kBusIdleAfter = 300us;
// The driver's work, which does not depend on the bus.
constexpr Duration kRemapTime = 250us;
constexpr double kPinnedBytesPerSecond = 4.5e9;
// A frame is pinned only once, and writing back has a link of its own.
constexpr double kUsesOfAFrame = 6;
constexpr double kWriteBackExposed = 1.0 / 3;
// What is fetched early takes the place of data that could have stayed. So its victim must be this
// many times as far off, which wastes loads only while the bus is idle.
constexpr Bytes kVictimFartherBy = 4;

}  // namespace

const Planner::Candidate* Planner::Ranking::best() {
  if (!std::exchange(built_, true)) std::ranges::make_heap(heap_, {}, &Candidate::score);
  return heap_.empty() ? nullptr : &heap_.front();
}

void Planner::Ranking::pop() {
  std::ranges::pop_heap(heap_, {}, &Candidate::score);
  heap_.pop_back();
}

void Planner::plan(const Situation& situation) {
  now_ = situation;
  costs_ = measured_costs();
  ++pass_;
  met_unfinished_work_ = false;
  if (now_.demand && now_.demand->fits) {
    for (const Want& want : now_.demand->wants) {
      if (want.goal == Tier::kNone) continue;
      want.chunk->wanted_by = pass_;
      want.chunk->wanted_in = want.goal;
    }
  }
  survey();
  tidy();
  if (now_.demand && now_.demand->fits) serve_demand();
  keep_to_budgets();
  prefetch();
}

Planner::Costs Planner::measured_costs() const {
  const double loading = residence_.inbound().bytes_per_second();
  return {.remap_in_bytes = loading * seconds(kRemapTime),
          .write_back = kWriteBackExposed * loading / residence_.outbound().bytes_per_second(),
          .pinning = loading / kPinnedBytesPerSecond / kUsesOfAFrame};
}

bool Planner::is_idle(const Chunk& chunk) {
  const bool idle = chunk.idle();
  met_unfinished_work_ |= !idle;
  return idle;
}

// If it is not, moving more than is needed costs nothing, and waiting may starve the GPU.
bool Planner::is_bus_in_use() const {
  return residence_.moves_in(Lane::kInbound) > 0 ||
         since(residence_.last_transfer()) < kBusIdleAfter;
}

bool Planner::stays_on_host(const Chunk& chunk) const {
  return now_.maps_host && chunk.home == Tier::kHost && forecaster_.stream_horizon(chunk.history);
}

bool Planner::is_dead(const Chunk& chunk) const {
  return chunk.is_dead_by(now_.latest_call) && !is_wanted(chunk);
}

// For how long its room would be free, over what that costs. For a chunk of full size that only has
// to be loaded again, it is the distance itself.
Bytes Planner::score_as_victim(const Chunk& chunk, const Forecast& next) const {
  const bool dead = is_dead(chunk);
  if (dead && (chunk.home != Tier::kDevice || !next.expected)) return kNever;
  if (chunk.hint == Hint::kExpel) return next.distance;
  if (chunk.home != Tier::kDevice) {
    const bool has_changed = chunk.host_digest && chunk.host_digest != chunk.spill_digest;
    return next.distance / (chunk.blocks.empty() ? 4 : has_changed ? 2 : 1);
  }

  const bool is_clean = dead || (chunk.host && !chunk.rewritten);
  double cost = costs_.remap_in_bytes / chunk.size;
  Bytes span = next.distance;
  if (chunk.dead_from == 0 && !next.life) {
    cost += is_clean ? 1 : 1 + costs_.write_back;
  } else if (!is_clean) {
    // It would be written for nothing, and only to spare what is needed soon after its end.
    cost += 1;
    span = std::min(span, next.life.value_or(0) + residence_.pool(Tier::kDevice).capacity());
  }
  const bool needs_frame = !dead && !chunk.host && !residence_.has_spare_host_frame(chunk.size);
  // A loop's first round finds out what should stream, and later ones keep to that.
  if (needs_frame && forecaster_.is_settled()) cost += costs_.pinning;
  return static_cast<Bytes>(span * (1 + costs_.remap_in_bytes / now_.chunk_size) / cost);
}

void Planner::survey() {
  for (Room* each : {&device_, &host_}) {
    each->victims.clear();
    each->owed = each->deferred = each->busy = each->busy_score = 0;
  }
  upcoming_.clear();
  early_on_device_ = 0;
  to_tidy_.clear();
  const bool settling = now_.maps_host && !now_.torture && !now_.demand &&
                        residence_.moves_under_way() == 0 &&
                        since(residence_.last_transfer()) > kSettleAfter;

  table_.for_each_chunk([&](Chunk& chunk) {
    if (chunk.keeps > 0) return;
    if (is_wanted(chunk)) {
      // On the GPU though the bus would do: it makes way, if nothing else can.
      if (chunk.home == Tier::kDevice && chunk.wanted_in == Tier::kHost) {
        device_.victims.add({&chunk, 0, 0});
      }
      return;
    }
    if (chunk.hint == Hint::kFetch && forecaster_.is_long_past(chunk.hinted_at))
      chunk.hint = Hint::kNone;
    Forecast next = forecaster_.forecast(chunk.history);
    if (chunk.named_by == now_.latest_call) next = {0, false};
    if (chunk.hint == Hint::kFetch) next = {0, true};
    if (chunk.hint == Hint::kExpel) next = {kNever - 1, false};

    // These contents will not be used again.
    const bool is_spent = next.life && chunk.dead_from == 0 && chunk.home != Tier::kNone;
    const bool worth_fetching =
        now_.prefetch && !is_spent && (chunk.fetched_early || !stays_on_host(chunk));
    if (chunk.heading == Tier::kDevice) {
      if (chunk.fetched_early && chunk.hint != Hint::kFetch && next.expected)
        early_on_device_ += chunk.size;
    } else if (next.expected && (worth_fetching || chunk.hint == Hint::kFetch)) {
      upcoming_.add({&chunk, next.distance, kNever - next.distance});
    }
    if (chunk.moving || chunk.home == Tier::kNone) return;
    const bool dead = is_dead(chunk);
    if (chunk.home != Tier::kSpill) {
      room(chunk.home).victims.add({&chunk, next.distance, score_as_victim(chunk, next)});
    }
    const bool on_device = chunk.home == Tier::kDevice;
    const bool flushed = now_.torture && now_.demand && (on_device || chunk.mapped);
    const bool settles = settling && chunk.home == Tier::kHost && !chunk.mapped;
    // A streamed block's next array will want the same place, so it goes only to make room.
    const bool droppable = dead && !(chunk.mapped && stays_on_host(chunk));
    if (flushed || settles || (on_device ? chunk.hint == Hint::kExpel : droppable)) {
      to_tidy_.push_back(&chunk);
    }
  });
}

// The moves that nobody's need for room drives.
void Planner::tidy() {
  left_to_expel_ = 0;
  for (Chunk* chunk : to_tidy_) {
    bool started = false;
    if (!is_idle(*chunk)) {
    } else if (is_dead(*chunk) && !chunk->mapped) {
      residence_.clear(*chunk);
      continue;
    } else if (is_dead(*chunk)) {
      started = remap(Action::kDrop, *chunk);
    } else if (chunk->home == Tier::kDevice) {
      started = !has_enough_asked(Tier::kHost) && page_out(*chunk, 0);
    } else {
      started = remap(chunk->mapped ? Action::kUnmap : Action::kMap, *chunk);
    }
    left_to_expel_ += !started && chunk->mapped;
  }
}

void Planner::serve_demand() {
  // What must leave the GPU for the others has the first claim on host memory.
  for (const bool from_disk : {false, true}) {
    for (const Want& want : now_.demand->wants) {
      if (want.met() || (want.chunk->home == Tier::kSpill) != from_disk) continue;
      fetch(*want.chunk, want.goal, 0);
    }
  }
}

void Planner::keep_to_budgets() {
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    const Bytes shortfall = residence_.pool(tier).shortfall();
    if (shortfall == 0) continue;
    room(tier).owed += shortfall + (tier == Tier::kHost ? now_.host_spare : 0);
    make_room(tier, 0);
  }
}

void Planner::prefetch() {
  if (now_.torture && now_.demand) return;
  const Bytes device_capacity = residence_.pool(Tier::kDevice).capacity();
  const Bytes host_capacity = residence_.pool(Tier::kHost).capacity();
  const Bytes margin = device_capacity / 12;
  // The bus can work far ahead through a stretch that needs no loads, if the future is sure.
  const Bytes reach = forecaster_.is_exact() ? device_capacity : margin;
  Bytes to_device = early_on_device_;
  Bytes from_disk = 0;
  while (const Candidate* best = upcoming_.best()) {
    const Candidate next = *best;
    Chunk& chunk = *next.chunk;
    upcoming_.pop();
    const bool asked_for = chunk.hint == Hint::kFetch;
    if (!asked_for && chunk.fetched_early) from_disk += chunk.size;
    if (chunk.moving) continue;

    if (chunk.home == Tier::kSpill) {
      if (from_disk < std::max(host_capacity / 8, margin))
        fetch(chunk, Tier::kHost, asked_for ? 1 : next.distance + margin);
      if (!asked_for && !chunk.fetched_early) from_disk += chunk.size;
    } else {
      if (!asked_for && stays_on_host(chunk)) continue;
      if (to_device < reach)
        fetch(chunk, Tier::kDevice, asked_for ? 1 : kVictimFartherBy * next.distance + margin);
      if (!asked_for) to_device += chunk.size;
    }
    chunk.fetched_early |= chunk.moving;
    const bool disk_done = residence_.bytes_in(Tier::kSpill) == 0 || has_enough_asked(Tier::kHost);
    if (disk_done && (to_device >= reach || has_enough_asked(Tier::kDevice))) break;
  }
}

// Frames are made ready a little ahead of the lane that will fill them, and no further.
bool Planner::has_enough_asked(Tier tier) { return room(tier).owed >= 2 * now_.chunk_size; }

void Planner::fetch(Chunk& chunk, Tier goal, Bytes horizon) {
  if (chunk.moving) return;
  if (chunk.home == goal || chunk.home == Tier::kDevice) {
    if (!chunk.mapped) remap(Action::kMap, chunk);
    return;
  }
  if (chunk.mapped && !is_idle(chunk)) return;

  const auto [action, tier, lane] =
      chunk.home == Tier::kSpill  ? std::tuple(Action::kSpillIn, Tier::kHost, Lane::kDiskRead)
      : chunk.home == Tier::kHost ? std::tuple(Action::kPageIn, Tier::kDevice, Lane::kInbound)
                                  : std::tuple(Action::kBack, goal, Lane::kRemap);
  if (has_enough_asked(tier)) return;
  if (FramePtr frame = obtain(tier, chunk.size, lane, horizon)) {
    residence_.start(action, chunk, std::move(frame));
  }
}

FramePtr Planner::obtain(Tier tier, Bytes size, Lane lane, Bytes horizon) {
  // Nothing could leave the GPU if the disk's chunks took the last frame and could not be evicted.
  const bool crowded =
      now_.demand && now_.demand->fills_host && !(now_.demand->over_the_bus && now_.maps_host);
  const Bytes way_out = lane == Lane::kDiskRead && crowded ? now_.chunk_size : 0;
  // Those that asked earlier in this pass come first.
  if (residence_.is_open(lane) && residence_.available(tier) >= room(tier).owed + size + way_out) {
    if (FramePtr frame = residence_.claim(tier, size)) return frame;
  }
  room(tier).owed += size + way_out;
  make_room(tier, horizon);
  room(tier).owed -= way_out;
  return nullptr;
}

void Planner::make_room(Tier tier, Bytes horizon) {
  Room& making = room(tier);
  const auto missing = [&] {
    return excess(making.owed,
                  residence_.available(tier) + residence_.being_freed(tier) + making.deferred);
  };
  // Data that is needed within this distance would fit on the GPU with all that comes before it.
  const Bytes soon = residence_.pool(Tier::kDevice).capacity() / 8 * 7;
  while (missing() > 0) {
    const Candidate* best = making.victims.best();
    if (!best) return;
    Chunk& chunk = *best->chunk;
    const bool dead = is_dead(chunk);
    const auto [_, distance, score] = *best;
    if (score < horizon) return;
    // Unfinished work usually ends soon, and its memory is the better victim.
    const bool patient = now_.demand && !now_.demand->impatient;
    if (making.busy >= missing()) {
      if (patient && !dead && distance < soon) return;
      if ((patient || horizon > 0) && score < making.busy_score / 3 * 2 && is_bus_in_use()) return;
    }

    making.victims.pop();
    if (distance < horizon || chunk.moving || chunk.home != tier) continue;
    if (!is_idle(chunk)) {
      if (making.busy < missing() && !dead) making.busy_score = score;
      making.busy += chunk.size;
    } else if (dead) {
      if (!remap(Action::kDrop, chunk)) making.deferred += chunk.size;
    } else if (tier == Tier::kDevice) {
      if (!page_out(chunk, horizon)) making.deferred += chunk.size;
    } else if (!spill_out(chunk)) {
      making.deferred += chunk.size;
    }
  }
}

bool Planner::page_out(Chunk& chunk, Bytes horizon) {
  FramePtr frame;
  if (!chunk.host && !(frame = obtain(Tier::kHost, chunk.size, Lane::kOutbound, horizon))) {
    return false;
  }
  if (!frame && !residence_.is_open(Lane::kOutbound)) return false;
  residence_.start(Action::kPageOut, chunk, std::move(frame));
  return true;
}

bool Planner::spill_out(Chunk& chunk) {
  if (residence_.is_open(Lane::kDiskWrite) && residence_.find_spill_room(chunk)) {
    residence_.start(Action::kSpillOut, chunk);
    return true;
  }
  // With the file full, the only way out of host memory is up.
  const bool file_is_full = residence_.is_open(Lane::kDiskWrite) || residence_.file_is_failing();
  if (!file_is_full || chunk.hint == Hint::kExpel || !residence_.is_open(Lane::kInbound) ||
      residence_.available(Tier::kDevice) < device_.owed + chunk.size) {
    return false;
  }
  FramePtr frame = residence_.claim(Tier::kDevice, chunk.size);
  if (frame) residence_.start(Action::kPageIn, chunk, std::move(frame));
  return chunk.moving;
}

bool Planner::remap(Action action, Chunk& chunk) {
  if (!residence_.is_open(Lane::kRemap)) return false;
  residence_.start(action, chunk);
  return true;
}

}  // namespace oversub
