#include "host/watchdog/watchdog.h"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "base/notice.h"
#include "base/observers.h"
#include "base/own_threads.h"
#include "budget/budget_table.h"
#include "budget/ledger.h"
#include "budget/limit_cause.h"
#include "budget/members.h"
#include "host/arrays/arrays.h"
#include "host/arrays/file_migrator.h"
#include "host/fork.h"
#include "host/libraries/advice.h"
#include "host/libraries/library_monitor.h"
#include "host/malloc/malloc_hooks.h"
#include "host/malloc/refusal.h"
#include "host/threads/pause.h"
#include "host/watchdog/cells.h"
#include "host/watchdog/ending.h"
#include "host/watchdog/exit_status.h"
#include "host/watchdog/gauge.h"
#include "host/watchdog/shared_page_scan.h"
#include "host/watchdog/thresholds.h"
#include "host/watchdog/turns.h"
#include "host/watchdog/usage_exchange.h"

namespace oversub::host {
namespace {

// One thread does not fill memory much faster than these.
constexpr Bytes kBytesPerMicrosecond = 8 * kKiB;
constexpr Bytes kBytesPerMicrosecondInHugePages = 40 * kKiB;

constexpr char kBudgetVariable[] = "_OVERSUB_BUDGET";

constinit std::atomic<bool> g_governed{false};
constinit std::atomic<bool> g_running{false};

// Tells a program that is at work from one that waits, by the processor time of its own threads.
class Activity {
 public:
  void sample() {
    const Instant now = Clock::now();
    if (now < sampled_at_ + 100ms) return;
    const Duration spent = time_on(CLOCK_PROCESS_CPUTIME_ID) - time_in_own_threads();
    if (32 * (spent - spent_) > now - sampled_at_) Ledger::instance().note_busy();
    sampled_at_ = now;
    spent_ = spent;
  }

 private:
  Instant sampled_at_;
  Duration spent_{};
};

// Zeros were given no room at their birth, so a thread that fills them must be met sooner.
Bytes room_to_fill(const State& state) {
  if (Arrays::instance().untouched_zeros <= state.room()) return state.room();
  return std::min(state.room(), excess(plan_for(state).keep_share, state.held));
}

class Watchdog {
 public:
  void run() {
    prefer_short_turns();
    for (;;) {
      SharedWakeup& wakeup = shared_budget()->header().watchdogs;
      const auto ticket = wakeup.ticket();
      if (g_governed || malloc_is_hooked()) {
        wakeup.wait(ticket, tick());
      } else {
        stop_throttling();
        allow_until(Clock::time_point::max());
        carry_out({}, {});
        wakeup.wait(ticket, 1h);
      }
    }
  }

 private:
  // Returns how long the program needs, at the least, to make the actions wrong.
  Clock::duration tick() {
    follow_limits_unless_governed();
    notice_departures();
    const State state = read_state();
    state.other_processes.members > 0 ? activity_.sample() : Ledger::instance().note_busy();
    const LastResorts resorts = last_resorts();
    // A notebook's kernel has no grace period: its cell fails instead.
    const Bytes signal_at = runs_cells() ? ~Bytes{0} : resorts.signal_at;
    Actions actions =
        escalation_.decide({.now = Clock::now(),
                            .state = state,
                            .usual_slack = usual_slack(),
                            .evictor = evictor_status(),
                            .pager_at_disk = Ledger::instance().host_cpu_mapped > 0,
                            .waits_for_turn = follow_turns(state),
                            .granted = granted_after_refusal(state),
                            .last_resorts = {signal_at, resorts.end_at, resorts.grace_period}});
    if (!g_governed) actions.ask_pager = actions.refuse = actions.signal = false;
    report_escalation(escalation_.pager_gives() && g_governed, escalation_.blame(),
                      escalation_.in_grace());
    if (runs_cells() && actions.refuse && escalation_.blame() >= state.other_processes.blame) {
      stop_growing_cell(state, resorts.signal_at, resorts.end_at);
    }
    const Bytes writers = std::min<Bytes>(1 + state.other_processes.busy, writers_);
    const Bytes room = room_to_fill(state);
    const Bytes speed = state.has_files || Arrays::instance().untouched_huge > room
                            ? kBytesPerMicrosecondInHugePages * writers_
                            : kBytesPerMicrosecond * writers;
    const Clock::duration until_full = std::clamp<Clock::duration>(
        std::chrono::microseconds(room / speed), Ledger::instance().is_busy() ? 1ms : 10ms, 100ms);
    const bool streaming = follow_streaming(state, actions, until_full);
    // The evictor's surveys follow these ticks, and it must find a pass early to read ahead of it.
    const auto rest = std::min<Clock::duration>(until_full, streaming         ? 2ms
                                                            : state.has_files ? 20ms
                                                                              : 100ms);

    if (actions.pause) pause_program(actions.pause_hooks, actions.pause_faults);
    allow_until(Clock::now() + until_full + 1ms);
    carry_out(actions, state);
    libraries_.follow(state);
    if (actions.pause) return 1ms;
    if (const auto start = Clock::now(); start > next_recount_) {
      recount_driver_pages(8 * kMiB);
      next_recount_ = start + 200 * (Clock::now() - start);
    }
    return rest;
  }

  // The pages that a process shared count in those that stay.
  void notice_departures() {
    BudgetTable& budget = *shared_budget();
    if (budget.slots().size() < 2) return;
    budget.sweep(false);
    const std::uint32_t departures = budget.header().departures;
    if (std::exchange(departures_, departures) != departures) budget.header().scan.notify();
  }

  // Throttles the program while pages of its arrays come and go, and says whether they do.
  bool follow_streaming(const State& state, const Actions& actions, Duration until_full) {
    const auto now = Clock::now();
    // The pages of a file that a fork shares may be coming by the child's faults.
    const bool streaming =
        actions.pause || (state.has_files &&
                          (state.file_pages != file_pages_ || state.other_processes.streaming > 0));
    const bool may_overrun = Arrays::instance().untouched_zeros > state.room() && until_full < 20ms;
    if (state.has_files && state.file_pages > file_pages_ + kMiB) Ledger::instance().note_busy();
    file_pages_ = state.file_pages;
    if ((streaming || may_overrun) && now > throttled_at_ + 50ms) {
      throttle_program();
      throttled_at_ = now;
    }
    if (now > throttled_at_ + 5s) stop_throttling();
    return streaming;
  }

  void carry_out(const Actions& actions, const State& state) {
    Ledger& ledger = Ledger::instance();
    if (!actions.pause) resume_program();
    if (actions.empty_pools) ++ledger.host_shortages;
    if (auto ask = ledger.on_host_pressure.load(); ask && actions.ask_pager) ask();
    if (actions.ask_evictor) wake_evictor();
    set_refusing(actions.refuse);
    if (actions.signal) begin_grace_period(state);
    if ((actions.end && was_asked_to_end()) || grace_period_is_over()) {
      end_program(Message("ending the program: %s, and it did not end when asked",
                          describe_use(state).c_str()),
                  kExitOutOfMemory);
    }
  }

  static void begin_grace_period(const State& state) {
    const Message problem(
        "out of host memory: %s, and nothing more can move to disk%s. %s, or free some memory",
        describe_use(state).c_str(),
        malloc_is_hooked() ? "" : " (host arrays can move only in a Python program)", host_cure());
    ask_program_to_end(problem);
  }

  Escalation escalation_;
  Activity activity_;
  LibraryMonitor libraries_;
  std::uint32_t departures_ = 0;
  Clock::time_point next_recount_;
  Clock::time_point throttled_at_;
  Bytes file_pages_ = 0;
  const Bytes writers_ = std::clamp(std::thread::hardware_concurrency(), 2U, 8U);
};

bool start_threads() {
  return start_own_thread("oversub-watch", [] { Watchdog().run(); }) && start_shared_page_scan();
}

void observe_host() {
  read_state();
  recount_driver_pages(usual_slack() / 2);
  if (const State state = read_state(); state.room() < state.slack) wake_evictor();
}

}  // namespace

bool start_watchdog() {
  if (!shared_budget()) return false;
  static std::once_flag once;
  std::call_once(once, [] {
    with_own_files([] { install_pause_handler(); });
    handle_forks();
    // A sanitizer has wrappers of its own.
    const bool may_wrap = !dlsym(RTLD_DEFAULT, "__sanitizer_get_allocated_size");
    watch_exits(may_wrap);
    if (may_wrap) watch_libraries();
    Ledger::instance().observe_host = observe_host;
    Ledger::instance().expect_growth = expect_growth;
  });
  g_governed = true;
  wake_watchdogs();
  Ledger::instance().note_busy();
  return g_running.exchange(true) || (g_running = start_threads());
}

void stop_watchdog() {
  g_governed = false;
  wake_watchdogs();
}

bool follow_inherited_budget() {
  if (shared_budget()) return watch_this_fork(), true;
  const char* path = std::getenv(kBudgetVariable);
  try {
    if (!path || !*path) throw ProcessTableError("is not named in the environment");
    auto* budget = new BudgetTable(path, Opening::kExisting);
    if (budget->header().host_limit == 0) throw ProcessTableError("has no limits yet");
    read_state();
    join_budget(*budget, true);
  } catch (const ProcessTableError& error) {
    alert(Message("this process runs outside the budget, whose file %s", error.what()));
    return false;
  }
  follow_limits_unless_governed();
  read_state();
  return start_watchdog();
}

Message describe_use(const State& state) {
  Message text("the program holds %s of the %s that %s allows", format_bytes(state.used()).c_str(),
               format_bytes(state.limit).c_str(), Ledger::instance().host.cause());
  if (state.chunks)
    text = Message("%s, %s of it for the GPU", text.c_str(), format_bytes(state.chunks).c_str());
  if (const Bytes others = state.other_processes.total(); others > 0) {
    text = Message("%s, %s of it in other processes", text.c_str(), format_bytes(others).c_str());
    if (const Member other = largest_other_member(); other.pid != 0) {
      text = Message("%s (%s in process %d; this is process %d)", text.c_str(),
                     format_bytes(other.host).c_str(), other.pid, getpid());
    }
  }
  return Message("%s%s", text.c_str(), what_keeps_arrays_in_ram().c_str());
}

void forget_watchdog() { g_running = false; }

void watch_this_fork() {
  if (g_running || !shared_budget() || g_running.exchange(true)) return;
  take_slot_after_fork();
  Ledger::instance().note_busy();
  read_state();
  if (malloc_is_hooked()) start_evictor();
  start_threads();
}

}  // namespace oversub::host
