#pragma once

#include "base/clock.h"

// The thread that measures how long the program waits for its arrays. Linux does not time page
// faults for a user, so it samples the program's threads for as long as pages keep coming.
namespace oversub::host {

bool start_stall_meter();

// From the evictor, when pages have come into the cache.
void wake_stall_meter();

// In page faults on the arrays' files, and paused for the disk. While some threads wait and others
// work, it grows by the share that wait.
double seconds_stalled();

void forget_stalls_after_fork();

}  // namespace oversub::host
