#pragma once

#include "host/watchdog/footprint.h"
#include "host/watchdog/plan.h"

// What this process tells the others of its budget, and what it learns from them. Thread-safe;
// takes no lock and allocates nothing.
namespace oversub::host {

// Fills in the parts of `state` that concern other processes, and `held`.
void exchange_with_company(const Footprint&, State& state);

// The process is about to grow by so much, in arrays or in memory that cannot move. Each holds for
// half a second, or until the next call.
void expect_arrays(Bytes bytes);
void expect_growth(Bytes bytes);

// From the watchdog.
void report_rung(bool pager_can_give, Bytes blame, bool is_ending);
// From the evictor: nothing of `held` can move, or 0 when something has.
void report_immovable(Bytes held);

void forget_standing_after_fork();

}  // namespace oversub::host
