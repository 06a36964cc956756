#include "host/watchdog/exit_status.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "base/message.h"
#include "base/observers.h"
#include "host/interpose.h"
#include "host/watchdog/cells.h"
#include "host/watchdog/ending.h"

namespace oversub::host {
namespace {

struct Crash {
  int signal;
  const char* name;
  struct sigaction previous;
};

// Rust and C++ abort, compilers' traps are illegal instructions, and C follows the null pointer.
constinit Crash g_crashes[] = {{SIGABRT, "SIGABRT"}, {SIGILL, "SIGILL"}, {SIGSEGV, "SIGSEGV"}};

void (*g_exit)(int), (*g_exit_of_c)(int), (*g_quick_exit)(int);
int (*g_kill)(pid_t, int), (*g_killpg)(pid_t, int), (*g_raise)(int);

bool has_default_action(int signal) {
  struct sigaction action;
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL;
}

bool is_failure_ours() { return was_asked_to_end() || just_ended_descendant() != 0; }

// Returns only if the program's status is its own.
void replace_status(bool has_failed) {
  end_if_asked_to();
  if (const pid_t process = has_failed ? just_ended_descendant() : 0) {
    exit_out_of_memory(
        Message("the program failed after its process %d was ended for lack of memory", process));
  }
}

template <void (*&kOriginal)(int)>
void on_bare_exit(int status) {
  replace_status(status != 0);
  kOriginal(status);
}

bool would_end_this_process(int signal) {
  constexpr int kHarmless[] = {0,       SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP,
                               SIGTTIN, SIGTTOU, SIGURG,  SIGWINCH};
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  return std::ranges::count(kHarmless, signal) == 0 && has_default_action(signal) &&
         !sigismember(&blocked, signal);
}

// Python does this after a KeyboardInterrupt, as many handlers of SIGTERM do after their work.
int on_kill(pid_t target, int signal) {
  const bool is_own_group = target == 0 || target == -getpgrp();
  if ((target == getpid() || is_own_group) && is_failure_ours() && would_end_this_process(signal)) {
    if (is_own_group) {
      std::signal(signal, SIG_IGN);
      g_kill(target, signal);
    }
    replace_status(true);
  }
  return g_kill(target, signal);
}

int on_killpg(pid_t group, int signal) {
  return group < 0 ? g_killpg(group, signal) : on_kill(-group, signal);
}

void end_if_refused(const Crash& crash) {
  if (!was_just_refused()) return;
  const Message text("the program crashed with %s after it was refused memory", crash.name);
  // A kernel has kept the explanation for a cell's error, which will not come.
  exit_out_of_memory(runs_cells() ? with_host_holders(text) : text);
}

int on_raise(int signal) {
  // faulthandler ends with this.
  const Crash* crash = std::ranges::find(g_crashes, signal, &Crash::signal);
  if (crash != std::end(g_crashes) && would_end_this_process(signal)) end_if_refused(*crash);
  if (is_failure_ours() && would_end_this_process(signal)) replace_status(true);
  return g_raise(signal);
}

void on_crash(int signal, siginfo_t* info, void* context) {
  const Crash& crash = *std::ranges::find(g_crashes, signal, &Crash::signal);
  const struct sigaction previous = crash.previous;
  const bool is_fault = info->si_code > 0, is_own = is_fault || info->si_pid == getpid();
  // faulthandler prints its traceback and steps aside. A virtual machine may recover instead.
  if (previous.sa_handler == SIG_DFL || (previous.sa_flags & SA_RESETHAND)) {
    std::signal(signal, SIG_DFL);
  }
  if (previous.sa_handler != SIG_DFL) {
    previous.sa_flags& SA_SIGINFO ? previous.sa_sigaction(signal, info, context)
                                  : previous.sa_handler(signal);
  }
  if (is_own && (signal == SIGABRT || has_default_action(signal))) {
    end_if_refused(crash);
    replace_status(true);
  }
  // A fault comes again by itself.
  if (!is_fault && previous.sa_handler == SIG_DFL) raise(signal);
}

}  // namespace

void watch_exits(bool may_wrap) {
  on_exit(
      [](int status, void*) {
        if (!is_failure_ours()) return;
        std::fflush(nullptr);
        replace_status(status != 0);
      },
      nullptr);
  const Interposition functions[] = {{"_exit", on_bare_exit<g_exit>, g_exit},
                                     {"_Exit", on_bare_exit<g_exit_of_c>, g_exit_of_c},
                                     {"quick_exit", on_bare_exit<g_quick_exit>, g_quick_exit},
                                     {"kill", on_kill, g_kill},
                                     {"killpg", on_killpg, g_killpg},
                                     {"raise", on_raise, g_raise}};
  if (may_wrap) interpose(functions);
}

// Only once: a handler that the program sets later passes the signal on to ours.
void catch_crashes() {
  static constinit std::atomic_flag caught;
  if (caught.test_and_set()) return;
  for (Crash& crash : g_crashes) {
    sigaction(crash.signal, nullptr, &crash.previous);
    if (crash.previous.sa_handler == SIG_IGN) continue;
    struct sigaction action{};
    action.sa_sigaction = on_crash;
    action.sa_mask = crash.previous.sa_mask;
    action.sa_flags =
        SA_SIGINFO | (crash.previous.sa_flags & (SA_ONSTACK | SA_RESTART | SA_NODEFER));
    sigaction(crash.signal, &action, nullptr);
  }
}

}  // namespace oversub::host
