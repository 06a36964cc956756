#pragma once

namespace oversub::host {

// Starts a detached, exempt thread that takes none of the program's signals. False if it cannot.
//
// A forked child often begins by closing every descriptor. A thread that had one open just then
// would go on to read and close whichever file the child opened next. So in a child's first 0.1 s
// the threads wait, unless they are needed.
bool start_own_thread(const char* name, void (*run)());
void need_own_threads();

// Asks the scheduler to run the calling thread as soon as it wakes, in short turns.
void prefer_short_turns();

}  // namespace oversub::host
