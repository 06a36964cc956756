#include "ledger/host_room.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "ledger/ledger.h"

namespace oversub {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Longer than the governor's tick, so that it gets a turn to empty the pools.
constexpr auto kPatience = 500ms;
// The disk may be busy all along with work that makes no room.
constexpr auto kLongestWait = 60s;

bool fits(Ledger& ledger, Bytes bytes) {
  if (auto observe = ledger.observe_host.load()) observe();
  return ledger.host.room() >= bytes;
}

bool wait_until_fits(Ledger& ledger, Bytes bytes) {
  Bytes least_used = ledger.host.used();
  auto deadline = Clock::now() + kPatience;
  const auto last_deadline = Clock::now() + kLongestWait;
  while (!fits(ledger, bytes)) {
    if (auto ask_pager = ledger.on_host_pressure.load()) ask_pager();
    if (ledger.host.used() + kMiB <= least_used || ledger.host_cpu_mapped > 0) {
      least_used = ledger.host.used();
      deadline = Clock::now() + kPatience;
    }
    if (Clock::now() > std::min(deadline, last_deadline)) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

}  // namespace

bool make_host_room(Bytes bytes) {
  Ledger& ledger = Ledger::instance();
  if (fits(ledger, bytes)) return true;
  if (bytes > ledger.host.limit()) return false;
  ++ledger.host_shortages;
  // Whatever can give memory back does so until the slack is free.
  ledger.host_slack += bytes;
  const bool made = wait_until_fits(ledger, bytes);
  ledger.host_slack -= bytes;
  return made;
}

bool prepare_to_pin(const void* start, Bytes size) {
  const auto prepare = Ledger::instance().on_host_pin.load();
  return !prepare || prepare(start, size);
}

}  // namespace oversub
