#pragma once

#include <pthread.h>
#include <sys/prctl.h>

#include <csignal>
#include <thread>

#include "base/exemption.h"
#include "base/signals_blocked.h"
#include "driver/driver.h"

namespace oversub {

// A thread of ours that calls the driver.
template <class Body>
std::thread start_thread(const char* name, CUcontext context, Body body) {
  const SignalsBlocked blocked;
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
