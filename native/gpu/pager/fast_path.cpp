#include "gpu/pager/fast_path.h"

namespace oversub {

void FastPath::update(bool allowed) {
  if (is_open_ && !allowed) {
    is_open_ = false;
    chunks_.table.for_each_chunk([&](Chunk& chunk) {
      if (!chunk.reachable()) return;
      ++chunk.pins;
      pinned_.push_back(&chunk);
    });
  }
  if (!pinned_.empty() && calls_inside_ == 0) {
    const FenceSet work = fences_.everything_issued();
    for (Chunk* chunk : std::exchange(pinned_, {})) {
      --chunk->pins;
      chunk->fences.add(work);
      chunk->awaits_scan = Chunk::kLaterScan;
    }
    search_.log_everything(work);
  }
  if (is_open_ || !allowed || !pinned_.empty() || chunks_.residence.moves_under_way() > 0) return;
  bool all_mapped = true;
  chunks_.table.for_each_chunk([&](const Chunk& chunk) { all_mapped &= chunk.mapped; });
  is_open_ = all_mapped;
}

}  // namespace oversub
