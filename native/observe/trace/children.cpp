#include "observe/trace/children.h"

#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "host/interpose.h"
#include "observe/trace/trace.h"

namespace oversub::trace {
namespace {

int (*g_kill)(pid_t, int);
int (*g_killpg)(pid_t, int);
pid_t (*g_wait)(int*);
pid_t (*g_waitpid)(pid_t, int*, int);
pid_t (*g_wait4)(pid_t, int*, int, rusage*);
int (*g_waitid)(idtype_t, id_t, siginfo_t*, int);

// A group is named by its leader.
int note_signal(int failure, pid_t target, int signal) {
  if (!failure && (signal == SIGTERM || signal == SIGKILL)) {
    fate(std::abs(target), Fate::kSignalled, signal);
  }
  return failure;
}

pid_t note_status(int* wanted, auto wait_with) {
  int own;
  int* status = wanted ? wanted : &own;
  const pid_t child = wait_with(status);
  if (child > 0 && WIFEXITED(*status)) fate(child, Fate::kExited, WEXITSTATUS(*status));
  if (child > 0 && WIFSIGNALED(*status)) fate(child, Fate::kKilled, WTERMSIG(*status));
  return child;
}

int traced_kill(pid_t target, int signal) {
  return note_signal(g_kill(target, signal), target, signal);
}

int traced_killpg(pid_t group, int signal) {
  return note_signal(g_killpg(group, signal), group, signal);
}

pid_t traced_wait(int* status) { return note_status(status, g_wait); }

pid_t traced_waitpid(pid_t child, int* status, int options) {
  return note_status(status, [&](int* to) { return g_waitpid(child, to, options); });
}

pid_t traced_wait4(pid_t child, int* status, int options, rusage* usage) {
  return note_status(status, [&](int* to) { return g_wait4(child, to, options, usage); });
}

int traced_waitid(idtype_t kind, id_t id, siginfo_t* child, int options) {
  const int failure = g_waitid(kind, id, child, options);
  if (failure || !child || child->si_pid == 0 || (options & WNOWAIT)) return failure;
  if (child->si_code == CLD_EXITED) fate(child->si_pid, Fate::kExited, child->si_status);
  if (child->si_code == CLD_KILLED || child->si_code == CLD_DUMPED) {
    fate(child->si_pid, Fate::kKilled, child->si_status);
  }
  return 0;
}

}  // namespace

void watch_children() {
  const host::Interposition functions[] = {
      {"kill", traced_kill, g_kill},    {"killpg", traced_killpg, g_killpg},
      {"wait", traced_wait, g_wait},    {"waitpid", traced_waitpid, g_waitpid},
      {"wait4", traced_wait4, g_wait4}, {"waitid", traced_waitid, g_waitid}};
  host::interpose(functions);
}

}  // namespace oversub::trace
