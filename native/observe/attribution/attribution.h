#pragma once

#include <string>

// Explains the memory: who holds what, how it adds up, and why it ran out.
namespace oversub::insight {

// Starts watching the program's driver calls. Call it before the hook attaches. It initialises no
// CUDA and starts no thread; later calls do nothing, and a forked child needs no call.
void start();

// For a process that is only observed: the GPUs' breakdown and largest holders, near the peak of
// what it had allocated. Empty if it never had a context.
std::string closing_report();

}  // namespace oversub::insight
