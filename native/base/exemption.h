#pragma once

#include <sys/types.h>

#include <chrono>

// The threads that free memory must never wait for it. An exempt thread is not paused when memory
// is short, and its mallocs are never refused and never go to a file.
namespace oversub {

// For the rest of the thread's life. Call it first thing in each of oversub's own threads. Such a
// thread runs on while a host array moves, so it must not write to the program's memory.
void exempt_this_thread();

// The same for a thread of ours that runs Python. It may write to any object, so it is held with
// the program's threads while a host array moves.
void exempt_python_thread();

bool this_thread_is_exempt();
// Whether it has called either of the above: it runs at times that the program cannot know.
bool this_thread_is_in_background();

// Whether that thread has called `exempt_this_thread`.
bool is_own_thread(pid_t thread);
// Whether it has called either function.
bool is_background_thread(pid_t thread);
// The processor time that the first kind of thread has used.
std::chrono::nanoseconds time_in_own_threads();
// For a forked child, which has none of them.
void forget_own_threads();

// For oversub's code on a thread of the program, such as a driver callback. Nests, and is cheap.
// Such a thread may still be held while host arrays are written out, which needs nothing from it.
class Exemption {
 public:
  Exemption();
  ~Exemption();
  Exemption(const Exemption&) = delete;
  Exemption& operator=(const Exemption&) = delete;
};

}  // namespace oversub
