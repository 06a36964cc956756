#pragma once

namespace oversub::host {

// Starts a detached, exempt thread that takes none of the program's signals. False if it cannot.
bool start_own_thread(const char* name, void (*run)());

// Asks the scheduler to run the calling thread as soon as it wakes, in short turns.
void prefer_short_turns();

}  // namespace oversub::host
