#pragma once

namespace oversub::host {

// A failed read of a mapped file can only arrive as SIGBUS. For host arrays, this turns it into an
// explanation and an exit status; any other SIGBUS goes where it would have gone.
void explain_bus_errors();

}  // namespace oversub::host
