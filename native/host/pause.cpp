#include "host/pause.h"

#include <dirent.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <thread>

#include "host/arrays.h"
#include "host/preload/shim.h"
#include "host/proc_file.h"
#include "host/wakeup.h"
#include "ledger/exemption.h"

namespace oversub::host {
namespace {

using namespace std::chrono_literals;

constexpr auto kTimeToStop = 1s;
constexpr auto kLongestWaitForWatchdog = 200ms;
constexpr std::size_t kHandlerStack = 16 << 10;

struct StoppingThread {
  std::atomic<pid_t> id;
  std::atomic<std::uint32_t> stopped_for;
  std::atomic<const char*> stack;
};

constinit Wakeup g_changed;
constinit std::atomic<bool> g_paused{false};
constinit std::atomic<Clock::time_point> g_paused_at{};
constinit std::atomic<double> g_seconds_paused{0};
constinit std::atomic<bool> g_even_in_hooks{false};
// Odd while the world is being stopped.
constinit std::atomic<std::uint32_t> g_stop{0};
constinit StoppingThread g_threads[4096];
constinit std::atomic<std::size_t> g_thread_count{0};
struct sigaction g_previous;

struct Leash {
  pid_t thread;
  int timer;
};

constinit Leash g_leashes[1024];
constinit std::size_t g_leash_count = 0;
constinit std::atomic<Clock::time_point> g_allowed_until{Clock::time_point::max()};

bool must_wait(Clock::time_point since) {
  if (this_thread_is_exempt()) return g_paused && g_even_in_hooks && !Arrays::Lock::is_held();
  const auto now = Clock::now();
  return g_paused || (now > g_allowed_until.load() && now < since + kLongestWaitForWatchdog);
}

StoppingThread* find_stopping(pid_t id) {
  for (auto& thread : std::span(g_threads, g_thread_count)) {
    if (thread.id == id) return &thread;
  }
  return nullptr;
}

void on_pause_signal(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const auto id = static_cast<pid_t>(syscall(SYS_gettid));
  // One of ours can be signalled, or leashed, in the moment before it says what it is.
  for (const auto since = Clock::now(); !is_own_thread(id);) {
    const auto ticket = g_changed.ticket();
    if (const auto stop = g_stop.load(); stop % 2) {
      if (auto* self = find_stopping(id)) {
        self->stack = static_cast<const char*>(__builtin_frame_address(0));
        self->stopped_for = stop;
      }
    } else if (!must_wait(since)) {
      break;
    }
    g_changed.wait(ticket, kLongestWaitForWatchdog);
  }
  errno = saved_errno;
  if (g_previous.sa_flags & SA_SIGINFO) {
    g_previous.sa_sigaction(signal, info, context);
  } else if (g_previous.sa_handler != SIG_DFL && g_previous.sa_handler != SIG_IGN &&
             info->si_code != SI_TKILL && info->si_code != SI_TIMER) {
    g_previous.sa_handler(signal);
  }
}

// The program may have taken the signal for itself.
bool handler_is_ours() {
  struct sigaction current;
  return sigaction(kPauseSignal, nullptr, &current) == 0 && current.sa_sigaction == on_pause_signal;
}

void send_pause(pid_t thread) { syscall(SYS_tgkill, getpid(), thread, kPauseSignal); }

template <class Visit>
bool for_each_program_thread(Visit visit) {
  const int folder = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return false;
  alignas(dirent64) char buffer[4096];
  long size;
  while ((size = syscall(SYS_getdents64, folder, buffer, sizeof buffer)) > 0) {
    for (long at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(buffer + at);
      if (const pid_t id = std::atoi(entry->d_name); id > 0 && !is_own_thread(id)) visit(id);
      at += entry->d_reclen;
    }
  }
  close(folder);
  return size == 0;
}

// Running, or waiting for the disk.
bool is_busy(pid_t thread) {
  char path[64];
  std::snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
  bool busy = false;
  for_each_line(path, [&](std::string_view line) {
    const std::string_view state = line.substr(line.rfind(')') + 1);
    busy = state.starts_with(" R") || state.starts_with(" D");
  });
  return busy;
}

// System calls, because glibc's timer_create allocates and needs a pthread_t for a thread's clock.
void put_on_leash(pid_t thread) {
  const std::span leashes(g_leashes, g_leash_count);
  if (g_leash_count == std::size(g_leashes) ||
      std::ranges::find(leashes, thread, &Leash::thread) != leashes.end()) {
    return;
  }
  sigevent event{.sigev_signo = kPauseSignal, .sigev_notify = SIGEV_THREAD_ID};
  event._sigev_un._tid = thread;
  const clockid_t cpu_time_of_thread = (~static_cast<unsigned>(thread) << 3) | 6;
  int timer;
  if (syscall(SYS_timer_create, cpu_time_of_thread, &event, &timer) != 0) return;
  constexpr timespec period{0, 1'000'000};
  constexpr itimerspec every_period{period, period};
  syscall(SYS_timer_settime, timer, 0, &every_period, nullptr);
  g_leashes[g_leash_count++] = {thread, timer};
}

// Signals the threads that have not stopped yet; true if there are none.
bool all_have_stopped(std::uint32_t stop) {
  bool all = true;
  const bool listed = for_each_program_thread([&](pid_t id) {
    const StoppingThread* thread = find_stopping(id);
    if (thread && thread->stopped_for == stop) return;
    all = false;
    if (thread || g_thread_count == std::size(g_threads)) return;
    g_threads[g_thread_count].id = id;
    ++g_thread_count;
    send_pause(id);
  });
  // Threads that are paused already cannot take another signal.
  if (!all) g_changed.notify();
  return listed && all;
}

}  // namespace

void install_pause_handler() {
  if (handler_is_ours()) return;
  struct sigaction action{};
  action.sa_sigaction = on_pause_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  sigfillset(&action.sa_mask);
  sigaction(kPauseSignal, &action, &g_previous);
}

void forget_pauses_after_fork() {
  g_paused = false;
  g_seconds_paused = 0;
  g_stop += g_stop % 2;
  g_leash_count = 0;
  g_allowed_until = Clock::time_point::max();
}

void pause_program(bool even_in_hooks) {
  if (!handler_is_ours()) return;
  if (g_even_in_hooks.exchange(even_in_hooks) && !even_in_hooks) g_changed.notify();
  if (!g_paused) g_paused_at = Clock::now();
  g_paused = true;
  for_each_program_thread([](pid_t thread) {
    if (!is_busy(thread)) return;
    send_pause(thread);
    put_on_leash(thread);
  });
}

void resume_program() {
  if (!g_paused.exchange(false)) return;
  g_seconds_paused += std::chrono::duration<double>(Clock::now() - g_paused_at.load()).count();
  g_changed.notify();
}

double seconds_paused() {
  const double before = g_seconds_paused;
  const std::chrono::duration<double> latest = Clock::now() - g_paused_at.load();
  return before + (g_paused ? latest.count() : 0);
}

void leash_program() {
  if (!handler_is_ours()) return unleash_program();
  for (std::size_t i = g_leash_count; i-- > 0;) {
    if (syscall(SYS_tgkill, getpid(), g_leashes[i].thread, 0) == 0) continue;
    syscall(SYS_timer_delete, g_leashes[i].timer);
    g_leashes[i] = g_leashes[--g_leash_count];
  }
  for_each_program_thread(put_on_leash);
}

void unleash_program() {
  while (g_leash_count > 0) syscall(SYS_timer_delete, g_leashes[--g_leash_count].timer);
}

void allow_until(Clock::time_point time) {
  if (g_allowed_until.exchange(time) < Clock::now()) g_changed.notify();
}

StoppedWorld::StoppedWorld() {
  g_thread_count = 0;
  const std::uint32_t stop = ++g_stop;
  if (!handler_is_ours()) return;
  const auto deadline = Clock::now() + kTimeToStop;
  // Twice, since a listing can skip a thread while another one exits.
  while (!(stopped_ = all_have_stopped(stop) && all_have_stopped(stop)) &&
         Clock::now() < deadline) {
    std::this_thread::sleep_for(100us);
  }
}

StoppedWorld::~StoppedWorld() {
  ++g_stop;
  g_changed.notify();
}

bool StoppedWorld::has_stack_in(const char* start, std::size_t size) const {
  return std::ranges::any_of(std::span(g_threads, g_thread_count), [&](const auto& thread) {
    const char* stack = thread.stack;
    return stack >= start && stack < start + size + kHandlerStack;
  });
}

}  // namespace oversub::host
