#pragma once

#include <sys/types.h>

#include <string_view>

#include "base/bytes.h"
#include "base/clock.h"

// Tells the user, once, that the program mostly waits for its arrays.
namespace oversub::host {

// How long it must have done so.
void set_host_patience(Duration patience);

// From the evictor, for each miss, with the bytes that it is worth.
void note_miss(const void* region, const void* address, Bytes weight);

// From the stall meter, with the total so far and the thread that has just waited most, or 0.
void judge_stalls(double seconds_stalled, pid_t thread);
bool is_stall_warning_due();

// Only Python can tell where another thread is. While a warning is due, this is the thread, and
// else 0. If nobody gives the warning soon, the meter does, with no line.
pid_t thread_to_warn_of();
void warn_of_stalls(std::string_view line);

// The host budget under which nothing would be on the disk.
Bytes budget_to_hold_all();

void forget_stall_history();

}  // namespace oversub::host
