#pragma once

#include "base/clock.h"
#include "host/watchdog/plan.h"

// Load control. A process that thrashes claims a window for its working set, which comes before
// other arrays. Claims that do not fit together take turns, the oldest first.
namespace oversub::host {

// From the evictor. A second claim can raise the first, but keeps its place and its time.
void claim_working_set(Bytes window, Duration time_to_read);

// From the watchdog, at each tick. Returns whether the process must wait for its turn.
bool follow_turns(const State&);

// The window that is this process's for now. 0 unless it has a turn.
Bytes granted_window();

void forget_turn_after_fork();

}  // namespace oversub::host
