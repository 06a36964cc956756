#include "ledger/host_room.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "ledger/budget.h"
#include "ledger/ledger.h"

namespace oversub {
namespace {

// Longer than the governor's tick, so that it gets a turn to empty the pools.
constexpr auto kPatience = 500ms;
// Another process empties its pools once a second at most.
constexpr auto kPatienceWithOthers = 1500ms;
// The disk may be busy all along with work that makes no room.
constexpr auto kLongestWait = 60s;

bool fits(Ledger& ledger, Bytes bytes) {
  if (auto observe = ledger.observe_host.load()) observe();
  return ledger.host.room() >= bytes;
}

// Changes for as long as another process is moving its data.
std::uint64_t progress_of_others() {
  std::uint64_t progress = 0;
  if (const BudgetRoster* budget = shared_budget()) {
    budget->for_each_other([&](const BudgetSeat& seat) {
      if (seat.behind > 0) progress += seat.progress;
    });
  }
  return progress;
}

bool wait_until_fits(Ledger& ledger, Bytes bytes) {
  Bytes least_used = ledger.host.used();
  std::uint64_t progress = 0;
  const auto patience = ledger.host.others() > 0 ? kPatienceWithOthers : kPatience;
  auto deadline = Clock::now() + patience;
  const auto last_deadline = Clock::now() + kLongestWait;
  while (!fits(ledger, bytes)) {
    if (auto ask_pager = ledger.on_host_pressure.load()) ask_pager();
    const std::uint64_t before = std::exchange(progress, progress_of_others());
    if (ledger.host.used() + kMiB <= least_used || ledger.host_cpu_mapped > 0 ||
        progress != before) {
      least_used = ledger.host.used();
      deadline = Clock::now() + patience;
    }
    if (Clock::now() > std::min(deadline, last_deadline)) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

bool ask_for_room(Ledger& ledger, Bytes bytes) {
  if (bytes > ledger.host.limit()) return false;
  ++ledger.host_shortages;
  ledger.note_busy();
  // Whatever can give memory back, in any process, does so until the slack is free.
  ledger.host_slack += bytes;
  if (!fits(ledger, bytes)) ring_watchdogs();
  const bool made = wait_until_fits(ledger, bytes);
  ledger.host_slack -= bytes;
  return made;
}

}  // namespace

bool make_host_room(Bytes bytes) {
  Ledger& ledger = Ledger::instance();
  // Said first, so that two processes do not count on the same room.
  const auto expect = ledger.host.others() > 0 ? ledger.expect_pins.load() : nullptr;
  if (expect) expect(bytes);
  if (fits(ledger, bytes)) return true;
  if (expect) expect(0);
  if (!ask_for_room(ledger, bytes)) return false;
  if (expect) expect(bytes);
  return true;
}

bool prepare_to_pin(const void* start, Bytes size) {
  const auto prepare = Ledger::instance().on_host_pin.load();
  return !prepare || prepare(start, size);
}

}  // namespace oversub
