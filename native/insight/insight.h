#pragma once

// Explains the memory: who holds what, how it adds up, and why it ran out.
namespace oversub::insight {

// Starts watching the program's driver calls. Call it before the hook attaches. It initialises no
// CUDA and starts no thread; later calls do nothing, and a forked child needs no call.
void start();

}  // namespace oversub::insight
