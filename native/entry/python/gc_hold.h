#pragma once

#include <nanobind/nanobind.h>

// Puts off automatic garbage collection, which would run the program's finalizers on whichever
// thread happens to allocate. The program may run meanwhile, and sees its own settings throughout.
// All of these need the GIL.
namespace oversub::python::gc_hold {

// `gc` is Python's module of that name.
void prepare(nanobind::handle gc);
void begin();
// Does nothing if there is no hold.
void end();

}  // namespace oversub::python::gc_hold
