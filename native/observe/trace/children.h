#pragma once

namespace oversub::trace {

// From now on, records how the children that the program waits for ended, and whom it asks to end.
// A process that is killed cannot say so itself. Call it once.
void watch_children();

}  // namespace oversub::trace
