#include "gpu/pager/chunks.h"

#include <unordered_set>

namespace oversub {

std::span<Chunk> Chunks::of(Extent extent) const {
  Allocation* allocation = table.find(extent.address);
  return allocation ? allocation->overlapping(extent.address, extent.size) : std::span<Chunk>();
}

std::optional<Extent> Chunks::requested_extent(CUdeviceptr address) const {
  const Allocation* allocation = table.find(address);
  if (!allocation || address >= allocation->base + allocation->size) return std::nullopt;
  return Extent{allocation->base, allocation->requested};
}

bool Chunks::is_on_device(Extent extent) const {
  return std::ranges::all_of(of(extent), &Chunk::is_resident);
}

Bytes Chunks::footprint(std::span<const Extent> extents, std::optional<Tier> only) const {
  std::unordered_set<const Chunk*> seen;
  Bytes total = 0;
  for (const Extent& extent : extents) {
    for (const Chunk& chunk : of(extent)) {
      if (only.value_or(chunk.home) == chunk.home && seen.insert(&chunk).second)
        total += chunk.size;
    }
  }
  return total;
}

void Chunks::add_size(Bytes allocation) {
  allocation_sizes.insert(allocation);
  largest_allocation = *allocation_sizes.rbegin();
  largest_lately = std::max(largest_lately, allocation);
}

void Chunks::remove_size(Bytes allocation) {
  allocation_sizes.extract(allocation);
  largest_allocation = allocation_sizes.empty() ? 0 : *allocation_sizes.rbegin();
}

void Chunks::set_keeps(Chunk& chunk, int keeps) {
  Bytes& kept = chunk.home == Tier::kDevice ? kept_on_device : kept_on_host;
  if (chunk.keeps == 0 && keeps > 0) kept += chunk.size;
  if (chunk.keeps > 0 && keeps == 0) kept -= chunk.size;
  chunk.keeps = keeps;
}

}  // namespace oversub
