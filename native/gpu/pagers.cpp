#include "gpu/pagers.h"

#include "base/fast_thread_local.h"

namespace oversub {
namespace {

OVERSUB_FAST_THREAD_LOCAL int t_keep_alives = 0;
OVERSUB_FAST_THREAD_LOCAL std::atomic<int>* t_counted_in = nullptr;

}  // namespace

constinit Pagers g_pagers;

KeepAlive::KeepAlive() {
  if (t_keep_alives++ == 0) ++*(t_counted_in = &pagers().users_[pagers().phase_ % 2]);
}

KeepAlive::~KeepAlive() {
  if (--t_keep_alives == 0) --*t_counted_in;
}

// New users go to the other counter, so that each in turn comes down to zero.
bool Pagers::await_users(Duration patience) {
  if (t_keep_alives > 0) --*t_counted_in;
  const Instant start = Clock::now();
  std::unique_lock lock(awaiting_);
  bool gone = true;
  for (int turn = 0; turn < 2 && gone; ++turn) {
    const std::atomic<int>& earlier = users_[phase_++ % 2];
    while (!(gone = earlier == 0) && since(start) < patience) std::this_thread::sleep_for(100us);
  }
  lock.unlock();
  if (t_keep_alives > 0) ++*t_counted_in;
  return gone;
}

}  // namespace oversub
