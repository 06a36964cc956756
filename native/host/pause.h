#pragma once

#include <cstddef>

// Holds the program's threads in a signal handler. Nothing here takes a lock or allocates, since a
// held thread may own any lock, malloc's too.
namespace oversub::host {

void install_pause_handler();
void forget_pauses_after_fork();

// Holds the threads that are running and not exempt, until `resume_program`. Sleeping threads are
// left alone, so call it again to catch those that wake.
void pause_program();
void resume_program();

// Holds every thread but oversub's own for as long as it lives, so that no byte changes. One at a
// time; its owner must not allocate or take a lock meanwhile.
class StoppedWorld {
 public:
  StoppedWorld();
  ~StoppedWorld();
  StoppedWorld(const StoppedWorld&) = delete;
  StoppedWorld& operator=(const StoppedWorld&) = delete;

  // False if some thread did not stop in time.
  explicit operator bool() const { return stopped_; }

  // Whether a held thread's stack is in or near this range, which then does change.
  bool has_stack_in(const char* start, std::size_t size) const;

 private:
  bool stopped_ = false;
};

}  // namespace oversub::host
