#include "host/mover.h"

#include <cerrno>
#include <cstring>

#include "common/notice.h"
#include "host/arrays.h"
#include "host/evictor.h"
#include "host/gauge.h"
#include "host/message.h"

namespace oversub::host {

using Mode = Segment::Mode;

bool Mover::move(Bytes bytes) {
  const bool ordinary_may_move = !may_have_unknown_pins();
  const PageMap pages;
  const Arrays::Lock lock;
  Arrays& arrays = Arrays::instance();
  moves_.clear();
  wanted_ = bytes;
  for (const auto& region : arrays.regions) {
    if (ordinary_may_move || !region->is_adopted()) choose_from(region, pages);
  }
  while (wanted_ > 0 && ordinary_may_move) {
    const auto region = arrays.adopt_largest();
    if (!region) break;
    choose_from(region, pages);
  }
  if (moves_.empty()) return false;

  bool stopped = false, moved = false;
  int error = 0;
  {
    const DiskWork work;
    const StoppedWorld world;
    stopped = static_cast<bool>(world);
    for (Move& move : moves_) {
      if (!stopped || world.has_stack_in(move.segment->address, move.segment->span.size)) continue;
      if (move.segment->move_to_file(move.to, world)) {
        moved = true;
      } else {
        error = errno;
      }
    }
  }
  moves_.clear();
  if (!stopped) explain_once("a thread would not stop for SIGURG");
  if (error) explain_once(std::strerror(error));
  return moved;
}

void Mover::choose_from(const std::shared_ptr<Region>& region, const PageMap& pages) {
  const std::size_t count = region->segments.size();
  const std::size_t first = moved_last_.region == region ? moved_last_.index : 0;
  for (std::size_t step = 0; step < count && wanted_ > 0; ++step) {
    const SegmentRef ref{region, (first + step) % count};
    Segment& segment = *ref.get();
    if (segment.mode != Mode::kPrivate && segment.mode != Mode::kAnonymous) continue;
    if (!pages.has_own_pages(segment.address, segment.span.size)) continue;
    auto to = segment.extent->is_writable() ? segment.extent
                                            : Arrays::instance().store.reserve(segment.span.size);
    if (!to) return;
    moves_.push_back({&segment, segment.extent, std::move(to)});
    wanted_ = excess(wanted_, segment.span.size);
    moved_last_ = ref;
  }
}

void Mover::explain_once(const char* problem) {
  if (std::exchange(explained_, true)) return;
  alert(
      Message("cannot move a host array to the spill file (%s); it stays in RAM, intact", problem));
}

}  // namespace oversub::host
