#pragma once

#include <cstddef>

#include "base/clock.h"

// Holds the program's threads in a signal handler, in a way that they cannot tell but by the clock.
// Nothing here takes a lock or allocates, since a held thread may own any lock, malloc's too.
namespace oversub::host {

// Call once the process has a second thread.
void install_pause_handler();
void forget_pauses_after_fork();

// Holds the threads that are running and not exempt, until `resume_program`. Sleeping threads are
// left alone, so call it again to catch those that wake. `even_in_hooks` also holds the program's
// threads that are inside an Exemption, where a copy from the GPU may be filling an array.
// `even_in_faults` signals those that wait for a page, which may otherwise go on for 100 ms: Linux
// looks at a thread's timer only if it is running at a tick.
void pause_program(bool even_in_hooks, bool even_in_faults);
void resume_program();
// By that, or by a StoppedWorld.
double seconds_paused();

// Busy threads can keep the watchdog off the CPU for longer than they need to overrun the budget.
// Once throttled, each checks in every few milliseconds of its own CPU time, and waits if it is
// past the time given to `allow_until`. Call `throttle_program` again to catch new threads.
void throttle_program();
void stop_throttling();
void allow_until(Clock::time_point);

// For a thread that is about to make a call that may block. A thread that has just woken must not
// begin one while a signal is on its way that was meant for the call or fault before.
void wait_while_threads_are_signalled();

// Holds every thread but oversub's own for as long as it lives, so that no byte changes. One at a
// time; its owner must not allocate or take a lock meanwhile.
class StoppedWorld {
 public:
  StoppedWorld();
  ~StoppedWorld();
  StoppedWorld(const StoppedWorld&) = delete;
  StoppedWorld& operator=(const StoppedWorld&) = delete;

  // False if some thread could not be held in time.
  explicit operator bool() const { return unheld_ == 0; }
  int unheld_thread() const { return unheld_; }

  // Whether a held thread's stack is in or near this range, which then does change.
  bool has_stack_in(const char* start, std::size_t size) const;

 private:
  int unheld_ = -1;
  Instant held_at_;
  double paused_before_ = 0;
};

}  // namespace oversub::host
