#include "host/arrays/bus_error.h"

#include <unistd.h>

#include <csignal>

#include "host/arrays/arrays.h"
#include "host/watchdog/ending.h"

namespace oversub::host {
namespace {

struct sigaction g_previous;
constinit std::atomic<bool> g_retried{false};

bool is_in_array(const void* address) {
  if (Arrays::Lock::is_held()) return false;
  const Arrays::Lock lock;
  return Arrays::instance().is_in_file(static_cast<const char*>(address), 1);
}

// faulthandler prints its traceback, steps aside and raises the signal anew, without the address.
bool was_passed_on(const siginfo_t& info, const ucontext_t& context) {
  return info.si_code == SI_TKILL && info.si_pid == getpid() && Arrays::instance().in_files > 0 &&
         (context.uc_stack.ss_flags & SS_DISABLE) == 0;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;
  if (is_fault && is_in_array(info->si_addr)) {
    end_with_data_lost("the spill file could not be read, or its disk has run out of space");
  }
  // The instruction will fault again, and then we see where.
  if (was_passed_on(*info, *static_cast<ucontext_t*>(context)) && !g_retried.exchange(true)) return;
  sigaction(signal, &g_previous, nullptr);
  if (!is_fault) raise(signal);
}

}  // namespace

void explain_bus_errors() {
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &g_previous);
}

}  // namespace oversub::host
