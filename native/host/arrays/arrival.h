#pragma once

#include "host/arrays/region.h"

namespace oversub::host {

// Pages of a segment that have come into the cache since the last survey.
struct Arrival {
  SegmentRef segment;
  Bytes bytes;
  // None of it was cached before.
  bool is_first;
  // The window in which it would not have had to leave.
  Bytes window_to_stay;
};

}  // namespace oversub::host
