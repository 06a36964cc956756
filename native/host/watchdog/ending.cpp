#include "host/watchdog/ending.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/message.h"
#include "base/notice.h"

namespace oversub::host {
namespace {

constinit std::atomic<pid_t> g_asked_to_end{0};

bool is_handled(int signal) {
  struct sigaction action;
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler != SIG_DFL &&
         action.sa_handler != SIG_IGN;
}

}  // namespace

int signal_to_end_with() {
  if (is_handled(SIGTERM)) return SIGTERM;
  return is_handled(SIGINT) ? SIGINT : 0;
}

void ask_program_to_end(int signal) {
  g_asked_to_end = getpid();
  kill(getpid(), signal);
}

bool was_asked_to_end() { return g_asked_to_end == getpid(); }

void exit_if_asked_to_end() {
  if (!was_asked_to_end()) return;
  std::fflush(nullptr);
  end_program("the program was asked to end because it outgrew its host budget", kExitOutOfMemory);
}

void end_program(std::string_view explanation, int status) {
  status == kExitOutOfMemory ? alert_out_of_memory(explanation) : alert(explanation);
  _exit(status);
}

void end_with_data_lost(const char* cause) {
  end_program(Message("part of a host array is lost: %s. Ending the program, which would otherwise "
                      "go on with wrong data. Check the disk, or choose another with --spill-dir",
                      cause),
              kExitDataLost);
}

}  // namespace oversub::host
