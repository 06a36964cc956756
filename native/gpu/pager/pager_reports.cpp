// Capacities, statistics and invariants.
#include "gpu/pager/pager.h"

namespace oversub {

Bytes Pager::capacity(Tier tier) const {
  const Bytes spare = tier == Tier::kHost ? host_spare() : 0;
  return round_down(excess(residence_.pool(tier).capacity(), spare), kGranule);
}

Bytes Pager::movable_capacity(Tier tier) const {
  return excess(capacity(tier), tier == Tier::kDevice ? kept_on_device_ : kept_on_host_);
}

Bytes Pager::operand_capacity() {
  Lock lock(mutex_);
  return room_for_operands();
}

Bytes Pager::room_for_operands() const {
  return round_down(movable_capacity(Tier::kDevice), chunk_size_) +
         round_down(movable_capacity(Tier::kHost), chunk_size_);
}

bool Pager::would_exceed_memory(Bytes size) {
  Lock lock(mutex_);
  return allocated_ + std::min(size, kLargestRequest) > room_for_operands();
}

PagerStats Pager::stats() {
  Lock lock(mutex_);
  const Duration stalled = stalled_ + (demands_.empty() ? Duration{} : since(stalled_since_));
  return {.device_used = device_account_.used(),
          .device_peak = device_account_.peak_used(),
          .device_limit = device_limit(),
          .allocated = allocated_,
          .moved = residence_.traffic(),
          .spilled = spilled_,
          .stalled_seconds = seconds(stalled)};
}

Pager::Frames Pager::frames() {
  Lock lock(mutex_);
  const Bytes homes = residence_.bytes_in(Tier::kDevice);
  return {.homes_on_device = homes,
          .spare_on_device = excess(device_account_.charged(), homes),
          .spare_on_host = residence_.pool(Tier::kHost).cached()};
}

std::string Pager::audit() {
  Lock lock(mutex_);
  std::string broken;
  const auto require = [&](bool holds, const char* invariant) {
    if (!holds && broken.empty()) broken = invariant;
  };
  std::array<Bytes, 4> homed{};
  Bytes device = 0, host = 0, shadows = 0, kept = 0;
  const auto inspect = [&](const Chunk& chunk) {
    homed[static_cast<int>(chunk.home)] += chunk.size;
    device += chunk.device ? chunk.size : 0;
    host += chunk.host ? chunk.size : 0;
    kept += chunk.keeps > 0 ? chunk.size : 0;
    require(chunk.pins >= 0, "pins are never negative");
    require(chunk.reachable() || is_exposed(chunk) || (chunk.pins == 0 && chunk.keeps == 0),
            "a chunk in use is mapped");
    require(chunk.mapped || !is_exposed(chunk), "a chunk that a table may lead to is mapped");
    if (chunk.moving) return;
    shadows += chunk.device && chunk.host ? chunk.size : 0;
    require((chunk.home == Tier::kDevice) == (chunk.device != nullptr), "a GPU frame is the home");
    require(chunk.home != Tier::kHost || chunk.host, "a host chunk has a frame");
    require(chunk.home != Tier::kSpill || (chunk.spill_digest && !chunk.host && !chunk.mapped),
            "a spilled chunk is in the file, and only there");
    require(chunk.blocks.empty() != chunk.spill_digest.has_value(), "a file copy has a digest");
    require(!(chunk.device && chunk.host) || chunk.host_digest, "a shadow has a digest");
    require(!(chunk.home == Tier::kHost && chunk.mapped && chunk.host_digest),
            "a copy that the program can write has no digest");
  };
  table_.for_each_chunk(inspect);
  for (const auto& allocation : freed_) std::ranges::for_each(allocation->chunks, inspect);

  require(device + residence_.pool(Tier::kDevice).cached() <= device_account_.charged(),
          "GPU frames are charged");
  require(host + residence_.pool(Tier::kHost).cached() <= Ledger::instance().host.charged(),
          "host frames are charged");
  require(spill_.used() <= spill_.reserved(), "the file is reserved before it is used");
  require(kept == kept_on_device_ + kept_on_host_, "kept bytes add up");
  if (reaping_ > 0) return broken;
  require(shadows == residence_.shadow_bytes(), "shadows add up");
  for (const Tier tier : {Tier::kNone, Tier::kDevice, Tier::kHost, Tier::kSpill}) {
    require(homed[static_cast<int>(tier)] == residence_.bytes_in(tier), "each tier adds up");
  }
  return broken;
}

}  // namespace oversub
