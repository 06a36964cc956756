#pragma once

// Adds to a trace what `oversub tune` replays: the program's launches, copies and waits.
namespace oversub::tune {

// Call it once a trace has started. It initialises no CUDA and starts no thread; later calls do
// nothing, and a forked child needs no call.
void start_recording();

}  // namespace oversub::tune
