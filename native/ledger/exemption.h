#pragma once

// The threads that free memory must never wait for it. An exempt thread is never paused, and its
// mallocs are never refused and never go to a file.
namespace oversub {

// For the rest of the thread's life. Call it first thing in each of oversub's own threads.
void exempt_this_thread();

bool this_thread_is_exempt();

// For oversub's code on a thread of the program, such as a driver callback. Nests; costs about 1
// ns.
class Exemption {
 public:
  Exemption();
  ~Exemption();
  Exemption(const Exemption&) = delete;
  Exemption& operator=(const Exemption&) = delete;
};

}  // namespace oversub
