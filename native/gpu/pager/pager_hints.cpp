// What the program and its pools tell the pager about their memory.
#include "gpu/pager/pager.h"

namespace oversub {
namespace {

// Whether nothing in the allocation is in use any more.
bool take_back(Allocation& allocation, Extent block) {
  std::optional<Bytes>& handed_out = allocation.handed_out;
  if (handed_out && *handed_out < block.size) handed_out.reset();  // A report was missed.
  if (handed_out) return (*handed_out -= block.size) == 0;
  return block == Extent{allocation.base, allocation.requested};
}

}  // namespace

std::atomic<std::uint64_t> Pager::tickets_{0};

std::span<Chunk> Pager::chunks_of(Extent extent) {
  Allocation* allocation = table_.find(extent.address);
  return allocation ? allocation->overlapping(extent.address, extent.size) : std::span<Chunk>();
}

void Pager::change_keeps(Chunk& chunk, int keeps) {
  Bytes& kept = chunk.home == Tier::kDevice ? kept_on_device_ : kept_on_host_;
  if (chunk.keeps == 0 && keeps > 0) kept += chunk.size;
  if (chunk.keeps > 0 && keeps == 0) kept -= chunk.size;
  chunk.keeps = keeps;
}

void Pager::keep(Extent extent) {
  Lock lock(mutex_);
  if (!options_.moves) return;
  Lease lease;
  const Operand operand{extent};
  collect({&operand, 1}, lease);
  Demand demand{.wants = lease.wants, .device_reserve = reserve_beside_keeps()};
  await(lock, demand);
  for (const Want& want : lease.wants) change_keeps(*want.chunk, want.chunk->keeps + 1);
}

void Pager::unkeep(Extent extent) {
  Lock lock(mutex_);
  for (Chunk& chunk : chunks_of(extent)) {
    // A release can be late, and meant for an earlier allocation. It must never end a hold.
    if (chunk.keeps <= (chunk.owner->held ? 1 : 0)) continue;
    chunk.fences.add(fences_.everything_issued());  // Its users were not tracked.
    change_keeps(chunk, chunk.keeps - 1);
  }
}

void Pager::prefetch(Extent extent) {
  Lock lock(mutex_);
  for (Chunk& chunk : chunks_of(extent)) {
    chunk.hint = Hint::kFetch;
    chunk.hinted_at = forecaster_.now();
  }
  request_plan();
}

void Pager::evict(Extent extent) {
  Lock lock(mutex_);
  if (!options_.moves) return;
  for (Chunk& chunk : chunks_of(extent)) chunk.hint = Hint::kExpel;
  const auto remains = [](const Chunk& chunk) {
    return chunk.hint == Hint::kExpel && chunk.keeps == 0 &&
           (chunk.home == Tier::kDevice || chunk.moving);
  };
  ++expelling_;
  await_background(lock, [&] { return std::ranges::none_of(chunks_of(extent), remains); });
  --expelling_;
  update_pressure();
  // The point of asking is to have the GPU's memory back.
  shed_frames(lock, true);
}

void Pager::note_graph_use(CUdeviceptr address) {
  Lock lock(mutex_);
  Allocation* allocation = table_.find(address);
  if (!allocation || std::exchange(allocation->in_graph, true)) return;
  set_pooled(*allocation, false);
  for (Chunk& chunk : allocation->chunks) chunk.dead_from = 0;
}

void Pager::set_pooled(Allocation& allocation, bool pooled) {
  if (std::exchange(allocation.pooled, pooled) == pooled) return;
  table_.publish_pooled(allocation);
  pooled ? pooled_ += allocation.size : pooled_ -= allocation.size;
  update_pressure();
}

bool Pager::handed_out_after(CUdeviceptr address, std::uint64_t ticket) {
  Lock lock(mutex_);
  const Allocation* allocation = table_.find(address);
  return allocation && allocation->ticket > ticket;
}

void Pager::block_freed(Extent block, std::optional<std::uint64_t> ticket) {
  Lock lock = lock_eagerly();
  Allocation* allocation = table_.find(block.address);
  if (!allocation || ticket.value_or(allocation->ticket) != allocation->ticket ||
      !take_back(*allocation, block) || allocation->in_graph) {
    return;
  }
  set_pooled(*allocation, true);
  // Even work whose pointer to it the hook missed must be over before the contents go. The end of a
  // calm sees to that for every chunk.
  const FenceSet users = calm_ ? FenceSet() : fences_.everything_issued();
  for (Chunk& chunk : allocation->chunks) {
    chunk.dead_from = calls_ + Chunk::kCallsOfGrace;
    chunk.hint = Hint::kNone;
    chunk.fences.add(users);
  }
}

void Pager::count_blocks(CUdeviceptr segment) {
  Lock lock(mutex_);
  if (Allocation* allocation = table_.find(segment)) allocation->handed_out = 0;
}

void Pager::revive(CUdeviceptr address) {
  Lock lock = lock_eagerly();
  if (Allocation* allocation = table_.find(address)) {
    for (Chunk& chunk : allocation->chunks) chunk.note_use();
  }
}

std::uint64_t Pager::block_reused(Extent block) {
  Lock lock = lock_eagerly();
  // A write through a missed pointer must fault, not land in a chunk that is being dropped.
  changed_.wait(lock, [&] {
    return std::ranges::none_of(chunks_of(block), [](const Chunk& chunk) {
      return chunk.moving && chunk.heading == Tier::kNone;
    });
  });
  Allocation* allocation = table_.find(block.address);
  if (!allocation) return 0;
  if (allocation->handed_out) *allocation->handed_out += block.size;
  set_pooled(*allocation, false);
  for (Chunk& chunk : allocation->overlapping(block.address, block.size)) {
    const bool was_freed = std::exchange(chunk.dead_from, 0) != 0;
    if (was_freed) Forecaster::renew(chunk.history);
    if (was_freed && !chunk.mapped && chunk.idle()) residence_.clear(chunk);
  }
  return allocation->ticket = ++tickets_;
}

}  // namespace oversub
