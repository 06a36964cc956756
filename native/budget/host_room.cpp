#include "budget/host_room.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "budget/budget_table.h"
#include "budget/ledger.h"

namespace oversub {
namespace {

// Longer than the governor's tick, so that it gets a turn to empty the pools.
constexpr auto kPatience = 500ms;
// Another process empties its pools once a second at most.
constexpr auto kPatienceWithOthers = 1500ms;
// The disk may be busy all along with work that makes no room.
constexpr auto kLongestWait = 60s;
// Two that wait can keep each other's data moving, with no gain.
constexpr auto kLongestInVainWithOthers = 3s;

bool fits(Ledger& ledger, Bytes bytes) {
  ledger.observe();
  return ledger.host.room() >= bytes;
}

// What the other processes are doing about the room.
struct Effort {
  bool is_owed = false;
  std::uint64_t progress = 0;  // Changes while they move data, whether that frees memory or not.
};

Effort effort_of_others() {
  Effort effort;
  if (const BudgetTable* budget = shared_budget()) {
    budget->for_each_other([&](const BudgetSlot& slot) {
      effort.is_owed |= slot.behind > 0 || slot.host_charged > 0;
      effort.progress += slot.progress;
    });
  }
  return effort;
}

// Unlike all that is used, this goes on falling when another process pins the room that was made.
Bytes used_but_for_pins(const Ledger& ledger) {
  const BudgetTable* budget = shared_budget();
  if (!budget) return ledger.host.used();
  const auto of = [](const BudgetSlot& slot) {
    return slot.host_charged + slot.cached + slot.anonymous;
  };
  Bytes total = of(budget->own());
  budget->for_each_other([&](const BudgetSlot& slot) { total += of(slot); });
  return total;
}

bool is_new_low(Bytes& lowest, Bytes now) {
  if (now + kMiB > lowest) return false;
  lowest = now;
  return true;
}

// Data that only goes to and fro is no reason to go on waiting, so the lows never rise again.
bool wait_until(Ledger& ledger, const std::function<bool()>& take) {
  const bool has_others = ledger.host.others() > 0;
  const Duration patience = has_others ? kPatienceWithOthers : kPatience;
  const Duration longest_in_vain = has_others ? kLongestInVainWithOthers : kLongestWait;
  Bytes least_used = ledger.host.used(), least_but_for_pins = used_but_for_pins(ledger);
  std::uint64_t progress = effort_of_others().progress;
  // Patience does not run out while our own arrays wait for the disk.
  const auto time_off_disk = [&] { return Clock::now() - ledger.evictor_at_disk.total(); };
  const Instant start = Clock::now();
  for (Instant gained_at = start, worked_at = time_off_disk(); !take();) {
    if (auto ask_pager = ledger.on_host_pressure.load()) ask_pager();
    const Instant now = Clock::now(), off_disk = time_off_disk();
    if (is_new_low(least_used, ledger.host.used())) gained_at = now;
    if (is_new_low(least_but_for_pins, used_but_for_pins(ledger))) gained_at = now;
    const Effort others = effort_of_others();
    const bool others_moved = std::exchange(progress, others.progress) != others.progress;
    if (gained_at == now || ledger.host_cpu_mapped > 0 || (others_moved && others.is_owed)) {
      worked_at = off_disk;
    }
    if (off_disk > worked_at + patience ||
        now > std::min(gained_at + longest_in_vain, start + kLongestWait)) {
      return false;
    }
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

bool ask_for_room(Ledger& ledger, Bytes bytes, const std::function<bool()>& take) {
  if (bytes > ledger.host.limit()) return false;
  ++ledger.host_shortages;
  ledger.note_busy();
  // Whatever can give memory back, in any process, does so until the slack is free.
  ledger.host_slack += bytes;
  if (!fits(ledger, bytes)) wake_watchdogs();
  const bool made = wait_until(ledger, take);
  ledger.host_slack -= bytes;
  return made;
}

}  // namespace

bool make_host_room(Bytes bytes) {
  Ledger& ledger = Ledger::instance();
  // Said first, so that two processes do not count on the same room.
  const auto expect = ledger.host.others() > 0 ? ledger.expect_growth.load() : nullptr;
  if (expect) expect(bytes);
  if (fits(ledger, bytes)) return true;
  if (expect) expect(0);
  if (!ask_for_room(ledger, bytes, [&] { return fits(ledger, bytes); })) return false;
  if (expect) expect(bytes);
  return true;
}

bool wait_for_host_room(Bytes bytes, const std::function<bool()>& take) {
  return take() || ask_for_room(Ledger::instance(), bytes, take);
}

}  // namespace oversub
