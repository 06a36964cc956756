#pragma once

#include "host/arrays/region.h"

// Threads that read ahead of sequential passes over file-backed arrays. The kernel alone keeps
// one request in flight, which is half of what a fast disk can do.
namespace oversub::host {

bool start_read_ahead();

enum class Direction { kForward, kBackward };

inline SegmentRef step(const SegmentRef& from, Direction direction) {
  return direction == Direction::kForward ? from.next() : from.previous();
}

// A pass seems about to reach this segment. All passes together may be `budget` bytes ahead.
// Needs the lock of the arrays.
void read_ahead_from(SegmentRef segment, Direction, Bytes budget);

// How far the passes that there are now may be ahead. Needs that lock too.
Bytes room_for_read_ahead();

}  // namespace oversub::host
