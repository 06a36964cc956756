#include "host/watchdog/cells.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/notice.h"
#include "base/observers.h"
#include "host/malloc/preload/shim.h"
#include "host/watchdog/ending.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/watchdog.h"

namespace oversub::host {
namespace {

// Enough for the kernel's messages and tracebacks. More is the user's data, whoever asks for it.
constexpr Bytes kLargestSpared = 16 * kMiB;
constexpr auto kBetweenInterrupts = 20ms;

constinit std::atomic<pid_t> g_kernel{0};
constinit std::atomic<pid_t> g_cell_thread{0};
constinit std::atomic<int> g_cell_signal{0};
constinit std::atomic<bool> g_in_cell{false};
constinit std::array<std::atomic<pid_t>, 64> g_kernel_threads{};
constinit Clock::time_point g_next_interrupt;
constinit std::atomic<Clock::time_point> g_impatient_until{};

// Whoever finds it taken goes without: one explanation is enough.
constinit std::atomic_flag g_failure_taken;
constinit std::array<char, sizeof(Message)> g_failure{};

pid_t this_thread() { return static_cast<pid_t>(syscall(SYS_gettid)); }

}  // namespace

void run_cells_here(int signal) {
  g_cell_signal = signal;
  g_cell_thread = this_thread();
  g_kernel = getpid();
}

bool runs_cells() { return g_kernel != 0 && g_kernel == getpid(); }

void set_in_cell(bool in_cell) { g_in_cell = in_cell; }

void set_kernel_threads(std::span<const pid_t> threads) {
  for (std::size_t i = 0; i < g_kernel_threads.size(); ++i) {
    g_kernel_threads[i] = i < threads.size() ? threads[i] : 0;
  }
}

bool is_spared(Bytes size) {
  if (size > kLargestSpared || !runs_cells()) return false;
  // Many libraries abort when a small block is refused, so an interrupt has the first turn.
  if (size < kSmallestArray && Clock::now() > g_impatient_until.load()) return true;
  const pid_t thread = this_thread();
  if (thread == g_cell_thread) return !g_in_cell;
  return std::ranges::any_of(g_kernel_threads, [&](const auto& each) { return each == thread; });
}

void report_refusal(std::string_view reason) {
  note_refusal();
  const Message text = with_host_holders(reason);
  const std::string_view explanation = text;
  observers().ran_out_of_memory(explanation);
  if (!runs_cells()) return alert(explanation);
  if (g_failure_taken.test_and_set()) return;
  g_failure[explanation.copy(g_failure.data(), g_failure.size() - 1)] = '\0';
  g_failure_taken.clear();
}

std::string take_cell_failure() {
  if (g_failure_taken.test_and_set()) return "";
  const auto copy = g_failure;
  g_failure[0] = '\0';
  g_failure_taken.clear();
  return copy.data();
}

bool cell_must_fail() {
  malloc_trim(0);
  const State state = read_state();
  if (state.used() <= state.limit) return false;
  report_refusal(Message("out of host memory: %s, and nothing more can move to disk",
                         describe_use(state).c_str()));
  return true;
}

void stop_growing_cell(const State& state, Bytes signal_at, Bytes end_at) {
  const Bytes stuck = state.held + state.chunks;
  if (stuck > end_at) {
    end_program(with_host_holders(Message(
                    "ending the kernel before the OOM killer does: %s, and it goes on growing "
                    "in code that cannot be interrupted",
                    describe_use(state).c_str())),
                kExitOutOfMemory);
  }
  if (stuck > signal_at) g_impatient_until = Clock::now() + kBetweenInterrupts;
  if (Clock::now() < g_next_interrupt) return;
  g_next_interrupt = Clock::now() + kBetweenInterrupts;
  syscall(SYS_tgkill, getpid(), g_cell_thread.load(), g_cell_signal.load());
}

}  // namespace oversub::host
