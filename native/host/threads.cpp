#include "host/threads.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <exception>
#include <thread>

#include "ledger/exemption.h"

namespace oversub::host {
namespace {

// Not pthread_sigmask, from which the preloaded library takes out the pause signal.
void set_signal_mask(const sigset_t* mask, sigset_t* before) {
  syscall(SYS_rt_sigprocmask, SIG_SETMASK, mask, before, _NSIG / 8);
}

}  // namespace

bool start_own_thread(const char* name, void (*run)()) {
  const Exemption exemption;
  sigset_t all, before;
  sigfillset(&all);
  set_signal_mask(&all, &before);
  bool started = true;
  try {
    std::thread([name, run] {
      exempt_this_thread();
      pthread_setname_np(pthread_self(), name);
      run();
    }).detach();
  } catch (const std::exception&) {
    started = false;
  }
  set_signal_mask(&before, nullptr);
  return started;
}

void prefer_short_turns() {
  // struct sched_attr, which glibc declares only from 2.41. Kernels before 6.12 ignore the runtime.
  struct {
    std::uint32_t size = 48, policy = SCHED_OTHER;
    std::uint64_t flags = 0;
    std::int32_t nice = getpriority(PRIO_PROCESS, 0);
    std::uint32_t priority = 0;
    std::uint64_t runtime_ns = 100'000, deadline = 0, period = 0;
  } attributes;
  if (sched_getscheduler(0) == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace oversub::host
