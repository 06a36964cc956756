#include "host/threads/pause.h"

#include <sys/mman.h>

#include <thread>

#include "base/exemption.h"
#include "base/wakeup.h"
#include "host/arrays/arrays.h"
#include "host/threads/program_threads.h"
#include "host/threads/signals.h"

namespace oversub::host {
namespace {

constexpr auto kTimeToStop = 1s;
constexpr auto kLongestWaitForWatchdog = 200ms;
constexpr auto kLongestWaitForMainThread = 50ms;
constexpr std::size_t kHandlerStack = 16 << 10;
// PID_MAX_LIMIT
constexpr std::size_t kThreadIds = 4 << 20;

constinit Wakeup g_changed;
constinit std::atomic<bool> g_paused{false};
constinit std::atomic<Clock::time_point> g_paused_at{};
constinit std::atomic<double> g_seconds_paused{0};
constinit std::atomic<bool> g_even_in_hooks{false};
constinit std::atomic<Clock::time_point> g_allowed_until{Clock::time_point::max()};

// The process whose world is being stopped, or 0. A vfork child sees its parent's.
constinit std::atomic<pid_t> g_stopping{0};
// The same, for one whose faulting threads are being signalled.
constinit std::atomic<pid_t> g_signalling{0};
// By thread id: the stack of a thread that is held. Mapped for the first stop.
using HeldStack = std::atomic<const char*>;
constinit std::atomic<HeldStack*> g_held{nullptr};
constinit std::atomic<bool> g_main_thread_is_held{false};

// One for the watchdog's thread, and one for the thread that stops the world.
constinit CpuTimers g_throttle_timers, g_stop_timers;
constinit Instant g_next_throttling, g_next_signalling;

bool must_wait(Clock::time_point since) {
  if (this_thread_is_exempt()) return g_paused && g_even_in_hooks && !Arrays::Lock::is_held();
  const auto now = Clock::now();
  return g_paused || (now > g_allowed_until.load() && now < since + kLongestWaitForWatchdog);
}

// With all signals blocked: a handler of the program's could write to an array.
template <class Condition>
void hold_while(pid_t thread, Condition also) {
  for (;;) {
    const auto ticket = g_changed.ticket();
    HeldStack* held = g_held;
    if (!g_stopping && !also()) {
      // Cleared before the last look, so that a stop which has seen it set is seen here.
      if (held) held[thread] = nullptr;
      if (!g_stopping) return;
    }
    if (held) held[thread] = static_cast<const char*>(__builtin_frame_address(0));
    g_changed.wait(ticket, g_stopping ? Duration(1h) : kLongestWaitForWatchdog);
  }
}

// The call that the thread was seen in, if it is still there.
std::optional<long> call_named_by(const siginfo_t& info, const ucontext_t& context) {
  if (info.si_code != SI_QUEUE || info.si_errno < 0) return std::nullopt;
  if (reinterpret_cast<std::uint64_t>(info.si_ptr) != fingerprint(context)) return std::nullopt;
  return info.si_errno;
}

// Linux offers a signal to the main thread first, and programs count on that. So one that has come
// during a hold waits for it.
void let_main_thread_go_first() {
  // Not glibc's call, at which a thread can be cancelled.
  constexpr timespec kStep{0, 100'000};
  for (const Instant start = Clock::now();
       g_main_thread_is_held && since(start) < kLongestWaitForMainThread;) {
    syscall(SYS_nanosleep, &kStep, nullptr);
  }
}

void on_pause_signal(const siginfo_t& info, ucontext_t& context) {
  const auto thread = static_cast<pid_t>(syscall(SYS_gettid));
  // One of ours can be signalled in the moment before it says what it is.
  if (is_own_thread(thread)) return;
  const bool is_main = thread == getpid();
  InterruptedCall call(context, call_named_by(info, context));
  if (is_main && call.was_waiting()) g_main_thread_is_held = true;
  const auto since = Clock::now();
  // A thread that only waits takes no memory.
  hold_while(thread, [&] { return !call.was_waiting() && must_wait(since); });
  if (!is_main) let_main_thread_go_first();
  call.take_programs_signal();
  if (is_main) g_main_thread_is_held = false;
  call.finish();
}

// Does what it can to hold the thread, and says whether it is held.
bool try_to_hold(pid_t thread) {
  if (g_held.load()[thread]) return true;
  const ThreadStatus status = status_of(thread);
  if (status.is_gone() || status.is_kernel_worker) return true;
  if (status.blocks_pause || status.has_pause_pending) return false;
  const auto blocked = status.state == 'R' ? std::nullopt : blocked_in(thread);
  // A call that waits for the disk may go on to look for signals, and is over soon anyway.
  const bool can_signal = blocked && (blocked->call.number < 0 ||
                                      (status.state == 'S' && blocked->call.can_be_resumed()));
  if (can_signal) {
    send_pause_signal(thread, blocked->call.number, blocked->fingerprint);
  } else {
    g_stop_timers.add(thread);
  }
  return false;
}

// A thread that is not held yet, -1 if they could not be listed, or 0.
pid_t try_to_hold_all() {
  pid_t unheld = 0;
  const pid_t main_thread = getpid();
  const bool listed = for_each_program_thread([&](pid_t thread) {
    if (thread != main_thread && !try_to_hold(thread)) unheld = thread;
  });
  // Until the others are held, a signal that it had blocked would go to one of them.
  const bool may_wait = unheld && status_of(main_thread).state == 'S';
  if (!may_wait && !try_to_hold(main_thread)) unheld = main_thread;
  return listed ? unheld : -1;
}

void signal_faulting_threads() {
  const Instant start = Clock::now();
  if (start < g_next_signalling) return;
  g_signalling = getpid();
  for_each_program_thread([](pid_t thread) {
    const ThreadStatus status = status_of(thread);
    if (status.state != 'D' || status.blocks_pause || status.has_pause_pending) return;
    if (const auto blocked = blocked_in(thread); blocked && blocked->call.number < 0) {
      send_pause_signal(thread, blocked->call.number, blocked->fingerprint);
    }
  });
  g_next_signalling = Clock::now() + std::min<Duration>(4 * since(start), 10ms);
}

bool map_table_of_held() {
  if (g_held) return true;
  void* table = mmap(nullptr, kThreadIds * sizeof(HeldStack), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (table == MAP_FAILED) return false;
  madvise(table, kThreadIds * sizeof(HeldStack), MADV_NOHUGEPAGE);
  g_held = static_cast<HeldStack*>(table);
  return true;
}

}  // namespace

void install_pause_handler() { handle_pause_signal(on_pause_signal); }

void forget_pauses_after_fork() {
  g_paused = g_main_thread_is_held = false;
  g_seconds_paused = 0;
  g_stopping = g_signalling = 0;
  if (HeldStack* held = g_held.exchange(nullptr)) munmap(held, kThreadIds * sizeof(HeldStack));
  g_throttle_timers.forget();
  g_stop_timers.forget();
  g_allowed_until = Clock::time_point::max();
}

void pause_program(bool even_in_hooks, bool even_in_faults) {
  if (g_even_in_hooks.exchange(even_in_hooks) && !even_in_hooks) g_changed.notify();
  if (!g_paused) g_paused_at = Clock::now();
  g_paused = true;
  throttle_program();
  if (even_in_faults) return signal_faulting_threads();
  if (g_signalling.exchange(0)) g_changed.notify();
}

void resume_program() {
  g_signalling = 0;
  if (!g_paused.exchange(false)) return;
  g_seconds_paused += std::chrono::duration<double>(Clock::now() - g_paused_at.load()).count();
  g_changed.notify();
}

double seconds_paused() {
  const double before = g_seconds_paused;
  const std::chrono::duration<double> latest = Clock::now() - g_paused_at.load();
  return before + (g_paused ? latest.count() : 0);
}

void throttle_program() {
  const Instant start = Clock::now();
  if (start < g_next_throttling) return;
  g_throttle_timers.remove_those_of_dead_threads();
  for_each_program_thread([](pid_t thread) {
    if (!g_throttle_timers.is_full() ||
        (!g_throttle_timers.has(thread) && status_of(thread).is_busy())) {
      g_throttle_timers.add(thread);
    }
  });
  // With thousands of threads, this takes a while.
  if (g_throttle_timers.is_full()) g_next_throttling = Clock::now() + 8 * since(start);
}

void stop_throttling() { g_throttle_timers.clear(); }

void allow_until(Clock::time_point time) {
  if (g_allowed_until.exchange(time) < Clock::now()) g_changed.notify();
}

void wait_while_threads_are_signalled() {
  const pid_t process = g_stopping ? g_stopping.load() : g_signalling.load();
  if (!process) [[likely]]
    return;
  const auto thread = static_cast<pid_t>(syscall(SYS_gettid));
  if (process != getpid() || is_own_thread(thread)) return;
  const int saved_errno = errno;
  const auto blocked = SignalMask::all();
  const Instant since = Clock::now();
  hold_while(thread, [&] { return g_signalling && must_wait(since); });
  if (thread != getpid()) let_main_thread_go_first();
  errno = saved_errno;
}

StoppedWorld::StoppedWorld() {
  if (!map_table_of_held()) return;
  g_stopping = getpid();
  // Those that are paused already say so when they wake.
  g_changed.notify();
  for (std::optional<Instant> deadline; !deadline || Clock::now() < *deadline;) {
    const Instant start = Clock::now();
    // Twice, since a listing can skip a thread while another one exits.
    if ((unheld_ = try_to_hold_all()) == 0 && (unheld_ = try_to_hold_all()) == 0) {
      held_at_ = Clock::now();
      paused_before_ = seconds_paused();
      return;
    }
    if (!deadline) deadline = Clock::now() + kTimeToStop + 8 * since(start);
    // They need the processor to answer.
    std::this_thread::sleep_for(std::max<Duration>(100us, since(start) / 2));
  }
}

StoppedWorld::~StoppedWorld() {
  if (unheld_ == 0) {
    g_seconds_paused +=
        std::max(seconds(since(held_at_)) - (seconds_paused() - paused_before_), 0.0);
  }
  g_stop_timers.clear();
  g_stopping = 0;
  g_changed.notify();
}

bool StoppedWorld::has_stack_in(const char* start, std::size_t size) const {
  bool found = false;
  const bool listed = for_each_program_thread([&](pid_t thread) {
    const char* stack = g_held.load()[thread];
    found |= stack >= start && stack < start + size + kHandlerStack;
  });
  return found || !listed;
}

}  // namespace oversub::host
