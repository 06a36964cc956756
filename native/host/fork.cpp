#include "host/fork.h"

#include <algorithm>

#include "base/fork_handlers.h"
#include "base/own_threads.h"
#include "budget/ledger.h"
#include "host/arrays/arrays.h"
#include "host/arrays/disk_traffic.h"
#include "host/arrays/stalls.h"
#include "host/interpose.h"
#include "host/malloc/refusal.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/thresholds.h"
#include "host/watchdog/watchdog.h"

namespace oversub::host {
namespace {

constinit std::atomic<pid_t> g_process{0};
constinit std::atomic<Encloser> g_enclose{[](FunctionRef<void()> fork) { fork(); }};
// Held from the first handler to the second.
thread_local std::optional<Arrays::Lock> t_lock;

void before_fork() {
  hold_off_redirection();
  t_lock.emplace();
  Arrays::instance().prepare_fork();
}

void after_fork_in_parent() {
  Arrays::instance().after_fork_in_parent();
  t_lock.reset();
  allow_redirection();
}

void start_afresh(void (*take_leases)(std::span<const int>)) {
  g_process = getpid();
  forget_own_threads();
  forget_pauses_after_fork();
  forget_stalls_after_fork();
  forget_disk_traffic_after_fork();
  Arrays::instance().after_fork_in_child(take_leases);
  t_lock.reset();
  allow_redirection();
  reset_gauge_after_fork();
  forget_governor();
  set_refusing(false);
  Ledger::instance().on_host_pressure = nullptr;
  forget_watchdog();
}

void after_fork_in_child() {
  start_afresh(take_into_own_files);
  if (Arrays::instance().in_files > 0) watch_this_fork();
}

}  // namespace

void handle_forks() {
  g_process = getpid();
  on_fork(ForkStage::kHost, {before_fork, after_fork_in_parent, after_fork_in_child});
}

void after_bare_fork_in_child() {
  start_afresh([](std::span<const int> leases) { std::ranges::for_each(leases, close); });
}

void enclose_bare_forks(Encloser enclose) { g_enclose = enclose; }

long bare_fork(FunctionRef<long()> make_child) {
  long child;
  int error;
  g_enclose.load()([&] {
    before_fork();
    child = make_child();
    error = errno;
    child == 0 ? after_bare_fork_in_child() : after_fork_in_parent();
  });
  errno = error;
  return child;
}

bool is_attached_process() { return g_process == getpid(); }

}  // namespace oversub::host
