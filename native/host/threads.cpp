#include "host/threads.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <exception>
#include <thread>

#include "common/clock.h"
#include "host/wakeup.h"
#include "ledger/exemption.h"

namespace oversub::host {
namespace {

constinit std::atomic<Instant> g_held_until{};
constinit Wakeup g_needed;

// On loading, so that it runs before the handler that may need the threads.
[[gnu::constructor]] void hold_threads_in_forks() {
  pthread_atfork(nullptr, nullptr, [] { g_held_until = Clock::now() + 100ms; });
}

void wait_while_held() {
  for (;;) {
    const auto ticket = g_needed.ticket();
    const Duration left = g_held_until.load() - Clock::now();
    if (left <= 0s) return;
    g_needed.wait(ticket, left);
  }
}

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
      wait_while_held();
      run();
    }).detach();
  } catch (const std::exception&) {
    started = false;
  }
  set_signal_mask(&before, nullptr);
  return started;
}

void need_own_threads() {
  if (g_held_until.load() == Instant{}) return;
  g_held_until = Instant{};
  g_needed.notify();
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
