#include "base/exemption.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ctime>

#include "base/clock.h"
#include "base/own_memory.h"

namespace oversub {
namespace {

// Read in malloc and in a signal handler, where the other TLS models could allocate.
[[gnu::tls_model("initial-exec")]] constinit thread_local std::atomic<int> t_exemptions{0};
[[gnu::tls_model("initial-exec")]] constinit thread_local int t_own_memory_only = 0;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool t_in_background = false;

void add_exemptions(int count) {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  t_exemptions.store(t_exemptions.load(std::memory_order_relaxed) + count,
                     std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

// Lock-free, because it is read while other threads are stopped. A thread that finds it full is
// merely stopped with the rest.
constinit std::atomic<pid_t> g_own_threads[256];

void replace_own_thread(pid_t old_entry, pid_t new_entry) {
  for (auto& entry : g_own_threads) {
    if (pid_t expected = old_entry; entry.compare_exchange_strong(expected, new_entry)) return;
  }
}

pid_t this_thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

constinit std::atomic<pid_t> g_python_thread{0};

void go_to_background() {
  add_exemptions(1);
  t_in_background = true;
}

// Not a thread_local object, whose destructor would cost the thread a malloc, and so an arena.
const pthread_key_t g_at_thread_exit = [] {
  pthread_key_t key;
  pthread_key_create(&key, [](void*) { replace_own_thread(this_thread_id(), 0); });
  return key;
}();

}  // namespace

void exempt_python_thread() {
  go_to_background();
  g_python_thread = this_thread_id();
}

bool is_background_thread(pid_t thread) {
  return thread == g_python_thread || is_own_thread(thread);
}

bool this_thread_is_in_background() { return t_in_background; }

void exempt_this_thread() {
  go_to_background();
  if (!is_own_thread(this_thread_id())) replace_own_thread(0, this_thread_id());
  pthread_setspecific(g_at_thread_exit, g_own_threads);
}

bool is_own_thread(pid_t thread) {
  return std::ranges::any_of(g_own_threads, [&](const auto& entry) { return entry == thread; });
}

std::chrono::nanoseconds time_in_own_threads() {
  std::chrono::nanoseconds total{};
  for (const pid_t thread : g_own_threads) {
    if (thread != 0) total += time_on(cpu_clock_of(thread));
  }
  return total;
}

void forget_own_threads() { std::ranges::fill(g_own_threads, 0); }

bool this_thread_is_exempt() { return t_exemptions.load(std::memory_order_relaxed) > 0; }

Exemption::Exemption() { add_exemptions(1); }

Exemption::~Exemption() { add_exemptions(-1); }

OwnMemoryOnly::OwnMemoryOnly() { ++t_own_memory_only; }

OwnMemoryOnly::~OwnMemoryOnly() { --t_own_memory_only; }

bool OwnMemoryOnly::active() { return t_own_memory_only > 0; }

}  // namespace oversub
