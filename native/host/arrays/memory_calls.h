#pragma once

namespace oversub::host {

// Stands in front of the calls that give memory a meaning which a mapping of a file would lose or
// change: madvise, mlock, asynchronous I/O, forks that run no handlers, and changes of user. Call
// it once.
void interpose_memory_calls();

}  // namespace oversub::host
