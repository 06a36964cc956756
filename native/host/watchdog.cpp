#include "host/watchdog.h"

#include <algorithm>
#include <thread>

#include "host/footprint.h"
#include "ledger/exemption.h"
#include "ledger/ledger.h"

namespace oversub::host {
namespace {

using namespace std::chrono_literals;

// No program dirties memory much faster.
constexpr Bytes kBytesPerMicrosecond = 8 * kKiB;

constinit FootprintMeter g_meter;
constinit Wakeup g_wakeup;
constinit std::atomic<Bytes> g_children{0};
constinit std::atomic<Bytes> g_base_slack{0};
constinit std::atomic<int> g_generation{0};

void watch(int generation) {
  exempt_this_thread();
  Ledger& ledger = Ledger::instance();
  auto next_recount = Clock::now();
  while (g_generation == generation) {
    const auto ticket = g_wakeup.ticket();
    observe();
    if (const auto start = Clock::now(); start > next_recount) {
      g_meter.recount_driver_pages(8 * kMiB);
      next_recount = start + 200 * (Clock::now() - start);
    }
    const Bytes room = ledger.host.room();
    if (room < g_base_slack / 4) ++ledger.host_shortages;
    if (auto ask_pager = ledger.on_host_pressure.load(); ask_pager && room < ledger.host_slack) {
      ask_pager();
    }
    const std::chrono::microseconds until_full(room / kBytesPerMicrosecond);
    g_wakeup.wait(ticket, std::clamp<Clock::duration>(until_full, 2ms, 100ms));
  }
}

}  // namespace

void start_watchdog() {
  Ledger::instance().observe_host = [] {
    observe();
    g_meter.recount_driver_pages(g_base_slack / 2);
    observe();
  };
  std::thread(watch, ++g_generation).detach();
}

void stop_watchdog() {
  ++g_generation;
  g_wakeup.notify();
}

void set_host_limit(Bytes limit) {
  Ledger& ledger = Ledger::instance();
  const Bytes slack = limit / 32;
  ledger.host_slack += slack - g_base_slack.exchange(slack);
  ledger.host.set_limit(limit);
}

void set_children(Bytes bytes) { g_children = bytes; }

Holdings observe() {
  const Footprint footprint = g_meter.read();
  const Holdings holdings{.anonymous = footprint.held + g_children, .swapped = footprint.swapped};
  Ledger::instance().host.set_observed(holdings.anonymous);
  return holdings;
}

}  // namespace oversub::host
