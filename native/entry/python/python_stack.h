#pragma once

#include "observe/attribution/sites.h"

namespace oversub::python {

// Reads the calling thread's Python frames, with or without the GIL. Under a Python whose frames it
// does not know, every stack is empty.
insight::PythonStack own_stack_reader();

// Before the interpreter ends, which frees the state of threads that are still running.
void stop_reading_stacks();

}  // namespace oversub::python
