// The operation that first takes the data past the budgets allocates and launches in one call. So
// during a call, the hook is asked to refuse such an allocation. The call fails before it has
// changed anything, and is made again with tiling on.
#pragma once

#include <nanobind/nanobind.h>

#include "gpu/overflow_guard.h"

namespace oversub::python {

// A `pure` call can be made again even after it has launched something.
inline OverflowGuard::Policy refusal_policy(bool pure) {
  return pure ? OverflowGuard::refuse : OverflowGuard::refuse_until_launch;
}

// For a call that has raised an error. True if it is to be made again.
inline bool clear_if_repeatable(const OverflowGuardScope& scope) {
  if (!scope.repeatable() || !PyErr_ExceptionMatches(PyExc_Exception)) return false;
  PyErr_Clear();
  return true;
}

}  // namespace oversub::python
