#pragma once

#include <pthread.h>
#include <sys/prctl.h>

#include <csignal>
#include <thread>

#include "base/exemption.h"
#include "driver/driver.h"

namespace oversub {

// A thread of ours that calls the driver. Signals are the program's, so it starts with all of them
// blocked.
template <class Body>
std::thread start_thread(const char* name, CUcontext context, Body body) {
  struct AllBlocked {
    AllBlocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~AllBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } blocked;
  return std::thread([=] {
    exempt_this_thread();
    pthread_setname_np(pthread_self(), name);
    prctl(PR_SET_TIMERSLACK, 1000);
    OwnCalls own;
    driver().cuCtxSetCurrent(context);
    body();
  });
}

}  // namespace oversub
