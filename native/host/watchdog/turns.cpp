#include "host/watchdog/turns.h"

#include <atomic>
#include <utility>

#include "budget/budget_table.h"
#include "budget/ledger.h"

namespace oversub::host {
namespace {

// To begin a turn, the working set is read a few times.
constexpr int kReadsInATurn = 16;
constexpr Duration kShortestTurn = 500ms;
// A program that has its window does not show when it is done with it, so every turn must end.
constexpr int kTurnsIfNoneWaits = 8;
// The process may have other work by now, or the one whose turn it is may be waiting for it.
constexpr Duration kLongestWait = 4s;

constinit std::atomic<Bytes> g_claimed{0}, g_granted{0};
constinit std::atomic<Duration> g_length_of_turn{};
// The watchdog's own.
constinit Instant g_claimed_at, g_followed_at;
constinit Duration g_used{}, g_waited{};

struct Queue {
  Bytes ahead = 0;
  bool any_waits = false;
};

Queue other_claims(const BudgetTable& budget, Instant now) {
  Queue queue;
  budget.for_each_other([&](const BudgetSlot& slot) {
    const Bytes claimed = slot.window_claimed;
    if (claimed == 0 || !slot.is_responsive(now)) return;
    if (slot.window_claimed_at.load() < g_claimed_at) queue.ahead += claimed;
    queue.any_waits |= slot.window_granted == 0;
  });
  return queue;
}

void drop_claim() {
  g_claimed = g_granted = 0;
  g_claimed_at = {};
  g_used = g_waited = {};
}

}  // namespace

void claim_working_set(Bytes window, Duration time_to_read) {
  if (g_claimed == 0) g_length_of_turn = std::max(kReadsInATurn * time_to_read, kShortestTurn);
  g_claimed = std::max<Bytes>(g_claimed, window);
}

bool follow_turns(const State& state) {
  BudgetTable& budget = *shared_budget();
  Ledger& ledger = Ledger::instance();
  const Instant now = Clock::now();
  const Duration passed = now - std::exchange(g_followed_at, now);
  const Bytes room = largest_window(state), claimed = std::min<Bytes>(g_claimed, room);
  bool waits = false;
  if (g_claimed > 0) {
    if (g_claimed_at == Instant{}) g_claimed_at = now;
    (g_granted > 0 ? g_used : g_waited) += passed;
    const Queue queue = other_claims(budget, now);
    const Duration length = g_length_of_turn.load() * (queue.any_waits ? 1 : kTurnsIfNoneWaits);
    if (g_used > length || g_waited > kLongestWait || !ledger.is_busy() || !state.has_files ||
        claimed == 0) {
      drop_claim();
    } else {
      waits = queue.ahead + claimed > room;
      g_granted = waits ? 0 : claimed;
      if (waits) ledger.note_busy();
    }
  }
  BudgetSlot& slot = budget.own();
  slot.window_claimed_at = g_claimed_at;
  slot.window_claimed = g_claimed_at == Instant{} ? 0 : claimed;
  slot.window_granted = g_granted.load();
  return waits;
}

Bytes granted_window() { return g_granted; }

void forget_turn_after_fork() { drop_claim(); }

}  // namespace oversub::host
