#include "gpu/pager/blocks.h"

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

std::atomic<std::uint64_t> Blocks::tickets{0};

void Blocks::note_graph_use(CUdeviceptr address) {
  Allocation* allocation = chunks_.table.find(address);
  if (!allocation || std::exchange(allocation->in_graph, true)) return;
  set_pooled(*allocation, false);
  for (Chunk& chunk : allocation->chunks) chunk.dead_from = 0;
}

void Blocks::set_pooled(Allocation& allocation, bool pooled) {
  if (std::exchange(allocation.pooled, pooled) == pooled) return;
  chunks_.table.publish_state(allocation);
  pooled ? chunks_.pooled += allocation.size : chunks_.pooled -= allocation.size;
  engine_.update_pressure();
}

bool Blocks::handed_out_after(CUdeviceptr address, std::uint64_t ticket) const {
  const Allocation* allocation = chunks_.table.find(address);
  return allocation && allocation->ticket > ticket;
}

void Blocks::freed(Extent block, std::optional<std::uint64_t> ticket) {
  Allocation* allocation = chunks_.table.find(block.address);
  if (!allocation || ticket.value_or(allocation->ticket) != allocation->ticket ||
      !take_back(*allocation, block) || allocation->in_graph) {
    return;
  }
  set_pooled(*allocation, true);
  // Even work whose pointer to it the hook missed must be over before the contents go. Leaving the
  // fast path sees to that for every chunk.
  const FenceSet users = fast_path_.is_open() ? FenceSet() : fences_.everything_issued();
  for (Chunk& chunk : allocation->chunks) {
    chunk.dead_from = chunks_.calls + Chunk::kCallsOfGrace;
    chunk.hint = Hint::kNone;
    chunk.fences.add(users);
    chunks_.forecaster.retire(chunk.history, chunk.size);
  }
}

void Blocks::count(CUdeviceptr segment) {
  if (Allocation* allocation = chunks_.table.find(segment)) allocation->handed_out = 0;
}

void Blocks::revive(CUdeviceptr address) {
  if (Allocation* allocation = chunks_.table.find(address)) {
    for (Chunk& chunk : allocation->chunks) chunk.note_use();
  }
}

void Blocks::reused(Extent block, std::uint64_t ticket) {
  // A write through a missed pointer must fault, not land in a chunk that is being dropped.
  monitor_.changed.wait([&] {
    return std::ranges::none_of(chunks_.of(block), [](const Chunk& chunk) {
      return chunk.moving && chunk.heading == Tier::kNone;
    });
  });
  reused_in_place(block, ticket);
}

void Blocks::reused_in_place(Extent block, std::uint64_t ticket) {
  Allocation* allocation = chunks_.table.find(block.address);
  if (!allocation) return;
  if (allocation->handed_out) *allocation->handed_out += block.size;
  set_pooled(*allocation, false);
  for (Chunk& chunk : allocation->overlapping(block.address, block.size)) {
    const bool was_freed = std::exchange(chunk.dead_from, 0) != 0;
    if (was_freed) chunks_.forecaster.renew(chunk.history);
    if (was_freed && !chunk.mapped && chunk.idle()) chunks_.residence.clear(chunk);
  }
  allocation->ticket = ticket;
}

}  // namespace oversub
