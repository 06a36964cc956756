#pragma once

#include "host/watchdog/plan.h"

// Puts the readings together into a State. Thread-safe; takes no lock and allocates nothing.
namespace oversub::host {

// Takes a fresh reading, and tells the ledger.
State read_state();

// How much more could be born as ordinary memory, as of the last reading.
Bytes birth_room();

// Each sets one input of later readings.
void set_limit(Bytes limit);
void recount_driver_pages(Bytes change);

// The slack that the ledger has when nobody waits for room.
Bytes usual_slack();

// Between surveys, the cache of the arrays is taken to change as the mapped file pages do.
// `file_pages` is `State::file_pages` from just before the survey.
void set_surveyed(Bytes cached, Bytes file_pages);

// Of the last survey's bytes, those that no other process counts; and the size of the segments
// that another does count, since a fork.
void set_counted_elsewhere(Bytes cached_here, Bytes size_elsewhere);

// Whether a device may be using ordinary memory at its physical address, unknown to us.
bool may_have_unknown_pins();

// All that a forked child holds and has charged is its parent's.
void reset_gauge_after_fork();

}  // namespace oversub::host
