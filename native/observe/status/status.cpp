#include "observe/status/status.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "base/exemption.h"
#include "base/own_threads.h"
#include "host/threads/program_threads.h"
#include "observe/status/page.h"
#include "observe/status/reporter.h"

namespace oversub::status {
namespace {

constexpr Duration kBetweenReports = 250ms;

// Never freed: the thread may outlive the exit handlers.
struct Publisher {
  pid_t process;
  Page page;
  Reporter reporter{};
  std::atomic<bool> exiting{false};
};

constinit std::atomic<pid_t> g_started_in{0};
constinit std::atomic<Publisher*> g_publisher{nullptr};

void keep_publishing() {
  Publisher& publisher = *g_publisher;
  Reporter& reporter = publisher.reporter;
  publisher.page.sweep();
  for (; !publisher.exiting; std::this_thread::sleep_for(kBetweenReports)) {
    try {
      if (host::program_has_no_threads()) with_program_files([] { std::exit(0); });
      publisher.page.ensure();
      reporter.sample_host();
      publisher.page.publish(reporter.report(true));
      reporter.sample_gpus();
      publisher.page.publish(reporter.report(false));
    } catch (const std::exception&) {
      // The program's shortage of memory is ours too, and passes.
    }
  }
  publisher.page.remove();
}

void withdraw() {
  Publisher* publisher = g_publisher;
  if (!publisher || publisher->process != getpid()) return;
  publisher->exiting = true;
  publisher->page.remove();
}

}  // namespace

void start(const std::string& folder) {
  if (g_started_in.exchange(getpid()) == getpid()) return;
  const Exemption exemption;
  // Calls that a parent's other threads were in will never return here.
  if (g_publisher) {
    for (hook::CallActivity& call : hook::g_call_activity) call.entered = call.left = 0;
  }
  auto* publisher = new Publisher{getpid(), Page(folder)};
  with_own_files([&] { publisher->page.ensure(); });
  g_publisher = publisher;
  [[maybe_unused]] static const int registered = std::atexit(withdraw);
  if (!start_own_thread("oversub-status", keep_publishing)) withdraw();
}

}  // namespace oversub::status
