#include "base/fork_handlers.h"

#include <pthread.h>

#include <atomic>

namespace oversub {
namespace {

struct Registration {
  int stage;
  ForkHandlers handlers;
  const Registration* next;
};

constexpr int kLastStage = static_cast<int>(ForkStage::kProcessTables);
constinit std::atomic<const Registration*> g_registered{nullptr};
// Those that saw this thread's fork begin. A later one has no lock to give back.
constinit thread_local const Registration* t_prepared = nullptr;

void run(int stage, void (*ForkHandlers::*moment)()) {
  for (const Registration* each = t_prepared; each; each = each->next) {
    if (each->stage == stage && each->handlers.*moment) (each->handlers.*moment)();
  }
}

void before_fork() {
  t_prepared = g_registered;
  for (int stage = 0; stage <= kLastStage; ++stage) run(stage, &ForkHandlers::before);
}

template <void (*ForkHandlers::*kMoment)()>
void after_fork() {
  for (int stage = kLastStage; stage >= 0; --stage) run(stage, kMoment);
}

}  // namespace

void on_fork(ForkStage stage, ForkHandlers handlers) {
  auto* added = new Registration{static_cast<int>(stage), handlers, g_registered};
  while (!g_registered.compare_exchange_weak(added->next, added)) continue;
  [[maybe_unused]] static const int registered = pthread_atfork(
      before_fork, after_fork<&ForkHandlers::in_parent>, after_fork<&ForkHandlers::in_child>);
}

}  // namespace oversub
