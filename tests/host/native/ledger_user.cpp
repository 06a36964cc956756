// Uses the ledger as the GPU pager and the hook do, but holds no memory.
#include <chrono>
#include <mutex>
#include <thread>

#include "base/exemption.h"
#include "budget/host_claim.h"
#include "budget/ledger.h"

using namespace oversub;

namespace {

constexpr Bytes kChunk = 2 * kMiB;

// Stands for a lock in the driver, which the program's threads take too.
std::mutex g_driver;
std::optional<HostClaim> g_claim;

}  // namespace

extern "C" {

void fill_budget_with_chunks() {
  Ledger& ledger = Ledger::instance();
  while (ledger.host.room() >= ledger.host_slack + kChunk && ledger.host.charge(kChunk)) {
  }
}

void fill_slack_with_chunks() {
  Ledger& ledger = Ledger::instance();
  while (ledger.host.room() >= 3 * kChunk && ledger.host.charge(kChunk)) {
  }
}

void start_spilling_chunks() {
  std::thread([] {
    exempt_this_thread();
    for (Ledger& ledger = Ledger::instance();;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      const std::lock_guard lock(g_driver);
      while (ledger.host.charged() > 0 && ledger.host.room() < ledger.host_slack) {
        ledger.host.refund(kChunk);
      }
    }
  }).detach();
}

void stay_at_the_disk() { Ledger::instance().host_cpu_mapped += kChunk; }

void touch_under_driver_lock(char* start, Bytes size) {
  for (Bytes at = 0; at < size; at += 4 * kMiB) {
    {
      const std::lock_guard lock(g_driver);
      std::fill_n(start + at, 4 * kMiB, 1);
    }
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void touch_inside_hook(char* start, Bytes size) {
  const Exemption exemption;
  std::fill_n(start, size, 1);
}

// Takes most of a spill budget of 10 MiB, `turns` times, while `holders` counts who has it.
int most_holders_at_once(std::atomic<int>* holders, int turns) {
  Account& spill = Ledger::instance().spill;
  int most = 0;
  while (turns > 0) {
    if (!spill.charge(6 * kMiB)) continue;
    most = std::max(most, ++*holders);
    std::this_thread::sleep_for(std::chrono::microseconds(20));
    --*holders;
    spill.refund(6 * kMiB);
    --turns;
  }
  return most;
}

bool pin(const void* start, Bytes size) {
  std::optional<HostClaim> claim;
  return prepare_to_pin(start, size, claim);
}

bool begin_pinning(int mib) { return g_claim.emplace(mib * kMiB).is_granted(); }

bool charge(int mib) { return Ledger::instance().host.charge(mib * kMiB); }

void end_pinning() { g_claim.reset(); }
}
