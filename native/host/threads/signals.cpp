#include "host/threads/signals.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "base/loaded_library.h"

namespace oversub::host {
namespace {

struct KernelAction {
  void (*handler)(int, siginfo_t*, void*);
  unsigned long flags;
  void (*restorer)();
  std::uint64_t mask;
};

constinit KernelAction g_glibcs{};
void (*g_handler)(const siginfo_t&, ucontext_t&) = nullptr;

void on_signal(int signal, siginfo_t* info, void* context) {
  if (info->si_code == SI_TKILL) return g_glibcs.handler(signal, info, context);
  const int saved_errno = errno;
  g_handler(*info, *static_cast<ucontext_t*>(context));
  errno = saved_errno;
}

// Go's stacks have no room for a handler. If it is loaded later, it sees to that by itself.
bool has_go_runtime() {
  bool found = false;
  LoadedLibrary::for_each(
      [&](const LoadedLibrary& each) { found |= each.definition("_cgo_topofstack") != nullptr; });
  return found;
}

}  // namespace

// glibc has set its handler by the time that a process has a second thread.
void handle_pause_signal(void (*handler)(const siginfo_t&, ucontext_t&)) {
  KernelAction action;
  syscall(SYS_rt_sigaction, kPauseSignal, nullptr, &action, sizeof action.mask);
  if (action.handler == on_signal || !(action.flags & SA_SIGINFO)) return;
  g_handler = handler;
  g_glibcs = action;
  // A call that is resumed may be signalled again, and an alternate stack is sized for one signal.
  const unsigned long flags = (action.flags & ~SA_ONSTACK) | (has_go_runtime() ? SA_ONSTACK : 0);
  action = {on_signal, flags | SA_RESTART, action.restorer, ~std::uint64_t{0}};
  syscall(SYS_rt_sigaction, kPauseSignal, &action, nullptr, sizeof action.mask);
}

void send_pause_signal(pid_t thread, int number, std::uint64_t word) {
  siginfo_t info{.si_signo = kPauseSignal, .si_errno = number, .si_code = SI_QUEUE};
  info.si_ptr = reinterpret_cast<void*>(word);
  syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, kPauseSignal, &info);
}

bool direct_to_this_thread(int signal) {
  const std::uint64_t only = std::uint64_t{1} << (signal - 1);
  const timespec at_once{};
  siginfo_t info;
  return syscall(SYS_rt_sigtimedwait, &only, &info, &at_once, sizeof only) == signal &&
         syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), signal, &info) == 0;
}

SignalMask::SignalMask(std::uint64_t blocked) {
  syscall(SYS_rt_sigprocmask, SIG_SETMASK, &blocked, &before_, sizeof blocked);
}

SignalMask::~SignalMask() {
  syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before_, nullptr, sizeof before_);
}

}  // namespace oversub::host
