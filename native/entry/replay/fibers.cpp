#include "entry/replay/fibers.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "base/bytes.h"

namespace oversub::replay::fibers {

struct Fiber {
  Instant due;
  std::uint64_t turn;  // Among those that are due together, the first to ask goes first.
  const void* awaited;
  Fiber* next;
  bool ended;
  std::function<void()>* body;
  ucontext_t context;
};

namespace {

constexpr Bytes kStack = 256 * kKiB;

// Constant, because libraries lock mutexes before this program's constructors have run.
constinit Fiber g_main{};
constinit Fiber* g_current = &g_main;
constinit Instant g_now{24h};  // The pager takes a time of zero for "long ago".
constinit std::uint64_t g_turns = 0;

void run_next() {
  Fiber* next = &g_main;
  for (Fiber* each = g_main.next; each; each = each->next) {
    if (each->due < next->due || (each->due == next->due && each->turn < next->turn)) next = each;
  }
  if (next->due == Instant::max()) {
    std::fputs("every thread of the replay waits for another\n", stderr);
    std::_Exit(1);
  }
  g_now = std::max(g_now, next->due);
  Fiber* previous = std::exchange(g_current, next);
  if (previous != next) swapcontext(&previous->context, &next->context);
}

void run_body() {
  (*g_current->body)();
  g_current->ended = true;
  wake_all(g_current);
  sleep_until(Instant::max());
}

void wake(Fiber& fiber, Duration delay) {
  fiber.awaited = nullptr;
  fiber.due = std::min(fiber.due, g_now + delay);
}

}  // namespace

Instant now() { return g_now; }

Fiber* current() { return g_current; }

Fiber* spawn(std::function<void()> body) {
  auto* fiber =
      new Fiber{g_now, ++g_turns, nullptr, g_main.next, false, new std::function(std::move(body))};
  getcontext(&fiber->context);
  fiber->context.uc_stack = {.ss_sp = new std::byte[kStack], .ss_flags = 0, .ss_size = kStack};
  makecontext(&fiber->context, run_body, 0);
  return g_main.next = fiber;
}

void join(Fiber* fiber) {
  while (!fiber->ended) wait(fiber);
}

void sleep_until(Instant then) { wait(nullptr, then); }

bool wait(const void* key, Instant deadline) {
  Fiber& self = *g_current;
  self.awaited = key;
  self.due = deadline;
  self.turn = ++g_turns;
  run_next();
  return std::exchange(self.awaited, nullptr) == nullptr;
}

void wake_one(const void* key, Duration delay) {
  Fiber* first = nullptr;
  for (Fiber* each = &g_main; each; each = each->next) {
    if (each->awaited == key && (!first || each->turn < first->turn)) first = each;
  }
  if (first) wake(*first, delay);
}

void wake_all(const void* key, Duration delay) {
  for (Fiber* each = &g_main; each; each = each->next) {
    if (each->awaited == key) wake(*each, delay);
  }
}

}  // namespace oversub::replay::fibers
