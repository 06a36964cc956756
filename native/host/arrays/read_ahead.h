#pragma once

#include "host/arrays/region.h"

// Threads that read ahead of sequential passes over file-backed arrays. The kernel alone keeps
// one request in flight, which is half of what a fast disk can do.
namespace oversub::host {

bool start_read_ahead();

// A pass seems about to reach this segment. All passes together may be `budget` bytes ahead.
// Needs the lock of the arrays.
void read_ahead_from(SegmentRef segment, Bytes budget);

}  // namespace oversub::host
