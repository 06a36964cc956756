#include "gpu/pager/hints.h"

namespace oversub {

void Hints::keep(Extent extent) {
  if (!options_.moves) return;
  for (const Want& want : admission_.map(extent, limits_.reserve_beside_kept())) {
    chunks_.set_keeps(*want.chunk, want.chunk->keeps + 1);
  }
}

void Hints::unkeep(Extent extent) {
  for (Chunk& chunk : chunks_.of(extent)) {
    // A release can be late, and meant for an earlier allocation. It must never end a hold.
    if (chunk.keeps <= (chunk.owner->held ? 1 : 0)) continue;
    chunk.fences.add(fences_.everything_issued());  // Its users were not tracked.
    chunks_.set_keeps(chunk, chunk.keeps - 1);
  }
}

void Hints::prefetch(Extent extent) {
  for (Chunk& chunk : chunks_.of(extent)) {
    chunk.hint = Hint::kFetch;
    chunk.hinted_at = chunks_.forecaster.now();
  }
  engine_.request_plan();
}

void Hints::evict(Extent extent) {
  if (!options_.moves) return;
  for (Chunk& chunk : chunks_.of(extent)) chunk.hint = Hint::kExpel;
  const auto remains = [](const Chunk& chunk) {
    return chunk.hint == Hint::kExpel && chunk.keeps == 0 &&
           (chunk.home == Tier::kDevice || chunk.moving);
  };
  engine_.await_expulsion([&] { return std::ranges::none_of(chunks_.of(extent), remains); });
  // The point of asking is to have the GPU's memory back.
  engine_.shed_frames(true);
}

bool Hints::is_held(CUdeviceptr address) const {
  const Allocation* allocation = chunks_.table.find(address);
  return allocation && allocation->held;
}

void Hints::hold(CUdeviceptr address) {
  const auto whole = chunks_.table.extent_of(address);
  if (!whole || is_held(address)) return;
  keep(*whole);
  if (Allocation* allocation = chunks_.table.find(address)) allocation->held = true;
}

std::vector<SharedFrame> Hints::share(Extent whole) {
  keep(whole);
  const std::span<Chunk> chunks = chunks_.of(whole);
  if (std::ranges::any_of(chunks, [](const Chunk& chunk) { return chunk.home != Tier::kDevice; })) {
    unkeep(whole);
    const Bytes room =
        excess(limits_.movable_capacity(Tier::kDevice), limits_.reserve_beside_kept());
    throw PagingError("what is sent stays on the GPU until it is freed, and these " +
                          format_bytes(whole.size) + " would take what is held there past 3/4 " +
                          "of the device budget of " + format_bytes(limits_.device_limit()) +
                          ". Up to " + format_at_most(round_down(room, kGranule)) +
                          " would fit. Raise --device-budget, or send a copy in host memory",
                      CUDA_ERROR_OUT_OF_MEMORY);
  }
  std::vector<SharedFrame> frames;
  for (Chunk& chunk : chunks) {
    chunk.owner->held = chunk.owner->shared = true;
    frames.push_back({chunk.device->handle(), chunk.size});
  }
  return frames;
}

}  // namespace oversub
