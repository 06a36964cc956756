#pragma once

#include "observe/trace/journal.h"

namespace oversub::trace {

// How full each tier is just now. Takes the GPU registry's and the pagers' locks.
Reading take_reading();

}  // namespace oversub::trace
