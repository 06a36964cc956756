#pragma once

namespace oversub::python {

// If the warning is due, gives it with the line at which the program waits. Needs the GIL.
void warn_of_stalls_if_due();

}  // namespace oversub::python
