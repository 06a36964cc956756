#pragma once

#include <atomic>

#include "observe/trace/journal.h"

namespace oversub::trace {

// How full each tier is just now. Takes the GPU registry's and the pagers' locks.
Reading take_reading();

// Set where there is a watchdog: for how long it has paused the program.
extern std::atomic<double (*)()> seconds_paused;

}  // namespace oversub::trace
