#include "host/watchdog/ending.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/message.h"
#include "base/notice.h"
#include "base/observers.h"
#include "budget/budget_table.h"
#include "host/watchdog/cells.h"
#include "host/watchdog/exit_status.h"
#include "host/watchdog/processes.h"
#include "host/watchdog/thresholds.h"

namespace oversub::host {
namespace {

// A fork inherits neither.
constinit std::atomic<pid_t> g_asked_to_end{0}, g_refused{0};
constinit std::atomic<Instant> g_end_of_grace{}, g_refused_at{};

// For how long a failure is put down to a refusal, or to a descendant's end.
Duration aftermath() { return std::max<Duration>(last_resorts().grace_period, 2s); }

bool is_handled(int signal) {
  struct sigaction action;
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler != SIG_DFL &&
         action.sa_handler != SIG_IGN;
}

// 0 if the program handles neither.
int signal_to_end_with() {
  if (is_handled(SIGTERM)) return SIGTERM;
  return is_handled(SIGINT) ? SIGINT : 0;
}

}  // namespace

void ask_program_to_end(std::string_view problem) {
  const auto saying = [&](const char* action) {
    return with_host_holders(
        Message("%.*s. %s", static_cast<int>(problem.size()), problem.data(), action));
  };
  if (runs_cells()) {
    alert_out_of_memory(saying("Interrupting the cell"));
    return void(kill(getpid(), SIGINT));
  }
  const int signal = signal_to_end_with();
  if (!signal) end_program(saying("Ending the program"), kExitOutOfMemory);
  const Duration grace_period = last_resorts().grace_period;
  alert_out_of_memory(
      saying(Message("Sending %s: the program has %g s to save its work",
                     signal == SIGTERM ? "SIGTERM" : "SIGINT", seconds(grace_period))
                 .c_str()));
  g_end_of_grace = Clock::now() + grace_period;
  g_asked_to_end = getpid();
  catch_crashes();
  tell_ancestors_of(getpid(), grace_period);
  kill(getpid(), signal);
}

bool was_asked_to_end() { return g_asked_to_end == getpid(); }

bool grace_period_is_over() { return was_asked_to_end() && Clock::now() >= g_end_of_grace.load(); }

void note_refusal() {
  g_refused_at = Clock::now();
  g_refused = getpid();
  catch_crashes();
}

bool was_just_refused() { return g_refused == getpid() && since(g_refused_at) < aftermath(); }

void tell_ancestors_of(pid_t process, Duration time) {
  const BudgetTable* budget = shared_budget();
  if (!budget) return;
  const Instant until = Clock::now() + time + aftermath();
  for (auto ancestor = parent_of(process); ancestor; ancestor = parent_of(*ancestor)) {
    for (BudgetSlot& slot : budget->slots()) {
      if (slot.owner == 0 || slot.pid != *ancestor || !slot.is_visible()) continue;
      slot.ended_descendant = process;
      slot.may_follow_until = until;
    }
  }
}

pid_t just_ended_descendant() {
  const BudgetTable* budget = shared_budget();
  if (!budget) return 0;
  // After vfork, the slot is the parent's.
  const BudgetSlot& own = budget->own();
  return own.pid == getpid() && Clock::now() < own.may_follow_until.load()
             ? own.ended_descendant.load()
             : 0;
}

void exit_if_asked_to_end() {
  if (was_asked_to_end()) std::fflush(nullptr);
  end_if_asked_to();
}

void end_if_asked_to() {
  if (!was_asked_to_end()) return;
  exit_out_of_memory("the program was asked to end because it outgrew its host budget");
}

void exit_out_of_memory(std::string_view last_line) {
  alert(last_line);
  tell_ancestors_of(getpid(), {});
  _exit(kExitOutOfMemory);
}

void end_program(std::string_view explanation, int status) {
  if (status == kExitOutOfMemory) {
    observers().ran_out_of_memory(explanation);
    exit_out_of_memory(explanation);
  }
  alert(explanation);
  _exit(status);
}

void end_with_data_lost(const char* cause) {
  end_program(Message("part of a host array is lost: %s. Ending the program, which would otherwise "
                      "go on with wrong data. Check the disk, or choose another with --spill-dir",
                      cause),
              kExitDataLost);
}

}  // namespace oversub::host
