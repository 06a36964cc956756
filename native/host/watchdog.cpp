#include "host/watchdog.h"

#include <pthread.h>

#include <csignal>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "common/notice.h"
#include "host/arrays.h"
#include "host/ending.h"
#include "host/gauge.h"
#include "host/malloc_hooks.h"
#include "host/pause.h"
#include "host/refusal.h"
#include "host/threads.h"
#include "ledger/ledger.h"

namespace oversub::host {
namespace {

using namespace std::chrono_literals;

// One thread does not fill memory much faster than this.
constexpr Bytes kBytesPerMicrosecond = 8 * kKiB;

constinit Wakeup g_wakeup;
constinit std::atomic<bool> g_governed{false};
constinit std::atomic<bool> g_running{false};
constinit std::atomic<Bytes> g_signal_at{0};
constinit std::atomic<Bytes> g_end_at{0};
constinit std::atomic<Clock::duration> g_grace_period{};
constinit std::atomic<const char*> g_cause{"--host-budget"};

double seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

class Watchdog {
 public:
  void run() {
    prefer_short_turns();
    for (;;) {
      const auto ticket = g_wakeup.ticket();
      if (g_governed || malloc_is_hooked()) {
        g_wakeup.wait(ticket, tick());
      } else {
        unleash_program();
        allow_until(Clock::time_point::max());
        carry_out({}, {});
        g_wakeup.wait(ticket, 1h);
      }
    }
  }

 private:
  // Returns how long the program needs, at the least, to make the orders wrong.
  Clock::duration tick() {
    const State state = read_state();
    Orders orders = ladder_.decide({.now = Clock::now(),
                                    .state = state,
                                    .usual_slack = usual_slack(),
                                    .evictor = evictor_status(),
                                    .pager_at_disk = Ledger::instance().host_cpu_mapped > 0,
                                    .granted = granted_after_refusal(state),
                                    .last_resorts = {g_signal_at, g_end_at, g_grace_period}});
    if (!g_governed) orders.ask_pager = orders.refuse = orders.signal = false;
    const Bytes speed = kBytesPerMicrosecond * (state.has_files ? writers_ : 1);
    const Clock::duration until_full =
        std::clamp<Clock::duration>(std::chrono::microseconds(state.room() / speed), 1ms, 100ms);
    const bool streaming = follow_streaming(state, orders);
    // The evictor's surveys follow these ticks, and it must find a pass early to read ahead of it.
    const auto rest = std::min<Clock::duration>(until_full, streaming         ? 2ms
                                                            : state.has_files ? 20ms
                                                                              : 100ms);

    if (orders.pause) pause_program(orders.pause_hooks);
    allow_until(Clock::now() + until_full + 1ms);
    carry_out(orders, state);
    if (orders.pause) return 1ms;
    if (const auto start = Clock::now(); start > next_recount_) {
      recount_driver_pages(8 * kMiB);
      next_recount_ = start + 200 * (Clock::now() - start);
    }
    return rest;
  }

  // Keeps the program on a leash while pages of its arrays come and go, and says whether they do.
  bool follow_streaming(const State& state, const Orders& orders) {
    const auto now = Clock::now();
    const bool streaming = orders.pause || (state.has_files && state.file_pages != file_pages_);
    file_pages_ = state.file_pages;
    if (streaming && now > leashed_at_ + 50ms) {
      leash_program();
      leashed_at_ = now;
    }
    if (now > leashed_at_ + 5s) unleash_program();
    return streaming;
  }

  void carry_out(const Orders& orders, const State& state) {
    Ledger& ledger = Ledger::instance();
    if (!orders.pause) resume_program();
    if (orders.empty_pools) ++ledger.host_shortages;
    if (auto ask = ledger.on_host_pressure.load(); ask && orders.ask_pager) ask();
    if (orders.ask_evictor) wake_evictor();
    set_refusing(orders.refuse);
    if (orders.signal) begin_grace_period(state);
    if (orders.end && was_asked_to_end()) {
      end_program(Message("ending the program: %s, and it did not end when asked",
                          describe_use(state).c_str()),
                  kExitOutOfMemory);
    }
  }

  static void begin_grace_period(const State& state) {
    const Message problem(
        "out of host memory: %s, and nothing more can move to disk%s. Raise --host-budget, or "
        "free some memory",
        describe_use(state).c_str(),
        malloc_is_hooked() ? "" : " (host arrays can move only under `oversub run`)");
    const int signal = signal_to_end_with();
    if (!signal) end_program(Message("%s. Ending the program", problem.c_str()), kExitOutOfMemory);
    alert(Message("%s. Sending %s: the program has %g s to save its work", problem.c_str(),
                  signal == SIGTERM ? "SIGTERM" : "SIGINT", seconds(g_grace_period)));
    ask_program_to_end(signal);
  }

  Ladder ladder_;
  Clock::time_point next_recount_;
  Clock::time_point leashed_at_;
  Bytes file_pages_ = 0;
  const Bytes writers_ = std::clamp(std::thread::hardware_concurrency(), 2U, 8U);
};

bool start_thread() {
  if (g_running.exchange(true)) return true;
  return g_running = start_own_thread("oversub-watch", [] { Watchdog().run(); });
}

void observe_host() {
  read_state();
  recount_driver_pages(usual_slack() / 2);
  if (const State state = read_state(); state.room() < state.slack) wake_evictor();
}

// Held from the first handler to the second.
thread_local std::optional<Arrays::Lock> t_fork_lock;

void before_fork() {
  t_fork_lock.emplace();
  Arrays::instance().prepare_fork();
}

void in_parent() {
  Arrays::instance().after_fork(false);
  t_fork_lock.reset();
}

void in_child() {
  Arrays::instance().after_fork(true);
  t_fork_lock.reset();
  forget_own_threads();
  forget_pauses_after_fork();
  set_forked();
  set_refusing(false);
  Ledger::instance().on_host_pressure = nullptr;
  g_running = false;
  if (Arrays::instance().in_files > 0) watch_this_fork();
}

}  // namespace

bool start_watchdog() {
  static std::once_flag once;
  std::call_once(once, [] {
    share_with_forks();
    install_pause_handler();
    pthread_atfork(before_fork, in_parent, in_child);
    Ledger::instance().observe_host = observe_host;
  });
  g_governed = true;
  g_wakeup.notify();
  return start_thread();
}

void stop_watchdog() {
  g_governed = false;
  g_wakeup.notify();
}

void set_host_limits(Bytes limit, const LastResorts& last_resorts, std::string_view cause) {
  // There are few causes, and the watchdog may be reading any of them.
  static auto& causes = *new std::set<std::string, std::less<>>;
  g_cause = causes.emplace(cause).first->c_str();
  g_signal_at = last_resorts.signal_at;
  g_end_at = last_resorts.end_at;
  g_grace_period = last_resorts.grace_period;
  const bool fell = limit + usual_slack() / 2 < Ledger::instance().host.limit();
  set_limit(limit);
  if (fell) g_wakeup.notify();
}

Message describe_use(const State& state) {
  Message text("the program holds %s of the %s that %s allows", format_bytes(state.used()).c_str(),
               format_bytes(state.limit).c_str(), g_cause.load());
  if (state.chunks)
    text = Message("%s, %s of it for the GPU", text.c_str(), format_bytes(state.chunks).c_str());
  if (state.others)
    text = Message("%s, %s of it in other processes", text.c_str(),
                   format_bytes(state.others).c_str());
  return text;
}

void watch_this_fork() {
  if (!g_running && !g_running.exchange(true)) {
    start_evictor();
    start_own_thread("oversub-watch", [] { Watchdog().run(); });
  }
}

}  // namespace oversub::host
