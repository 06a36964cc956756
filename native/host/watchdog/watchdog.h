#pragma once

#include "base/message.h"
#include "host/watchdog/escalation.h"

// The native thread that measures the process and carries out the ladder's orders. It runs while C
// code holds the GIL, takes no lock and allocates nothing.
namespace oversub::host {

// Join a budget first. False if the thread cannot be started.
bool start_watchdog();
// No more refusals, endings or calls to the pager. Host arrays are kept in their window to the
// last, because Python walks its objects as it exits.
void stop_watchdog();

// For a process with no Python: joins the budget that the environment names, starts the watchdog,
// and obeys the limits that the budget's governors set. False, with a message, if it cannot.
bool follow_inherited_budget();

// "the program holds 5.90 GiB of the 6.00 GiB that --host-budget allows"
Message describe_use(const State&);

// Gives a forked child its seat in the budget and our threads. Cheap if it has them.
void watch_this_fork();
void forget_watchdog();

}  // namespace oversub::host
