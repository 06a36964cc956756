#include "host/arrays/stall_warning.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "base/notice.h"
#include "base/observers.h"
#include "budget/ledger.h"
#include "budget/limit_cause.h"
#include "host/arrays/disk_traffic.h"
#include "host/watchdog/gauge.h"

namespace oversub::host {
namespace {

constexpr Duration kLongestWaitForLine = 2s;

struct Totals {
  Instant at{};
  double stalled = 0;
  Bytes read = 0;
};

constinit std::atomic<Duration> g_patience{10s};
constinit std::atomic<const void*> g_missed_address{nullptr};

// The meter's own: totals that are at least a tenth of the patience apart, oldest first.
constinit std::array<Totals, 11> g_history{};
constinit pid_t g_last_thread = 0;
// Set before `g_thread`, and never changed after.
constinit Totals g_first{}, g_last{};
constinit std::atomic<pid_t> g_thread{0};

}  // namespace

void set_host_patience(Duration patience) { g_patience = patience; }

// A majority vote, in which old misses soon lose their say.
void note_miss(const void* region, const void* address, Bytes weight) {
  static constinit const void* leader = nullptr;
  static constinit Bytes lead = 0;
  if (region != leader && weight >= lead) leader = region, lead = 0;
  lead = region == leader ? std::min(lead + weight, kGiB) : lead - weight;
  if (region == leader) g_missed_address = address;
}

void judge_stalls(double seconds_stalled, pid_t thread) {
  const Totals now{Clock::now(), seconds_stalled, disk_traffic().read};
  if (thread != 0) g_last_thread = thread;
  if (g_last.at != Instant{}) {
    if (now.at > g_last.at + kLongestWaitForLine) warn_of_stalls("");
    return;
  }
  const Duration patience = g_patience;
  if (now.at - g_history.back().at < patience / 10) return;
  std::shift_left(g_history.begin(), g_history.end(), 1);
  g_history.back() = now;
  for (const Totals& then : g_history) {
    const Duration passed = now.at - then.at;
    if (passed < patience || 2 * (now.stalled - then.stalled) <= seconds(passed)) continue;
    g_first = then;
    g_last = now;
    g_thread = g_last_thread ? g_last_thread : getpid();
    return;
  }
}

bool is_stall_warning_due() { return g_thread != 0; }

pid_t thread_to_warn_of() { return g_thread; }

void warn_of_stalls(std::string_view line) {
  if (g_thread.exchange(0) == 0) return;
  const Message where("%s%.*s", line.empty() ? "" : " at ", static_cast<int>(line.size()),
                      line.data());
  notice_on("host stalls",
            Message("the program waited for the disk for %.1f of the last %.1f s%s, and read %s, "
                    "mostly of %s. "
                    "%s: with %s, all of its data would stay in RAM",
                    g_last.stalled - g_first.stalled, seconds(g_last.at - g_first.at),
                    where.c_str(), format_bytes(g_last.read - g_first.read).c_str(),
                    observers().describe_host_array(g_missed_address).c_str(), host_cure(),
                    format_bytes(budget_to_hold_all()).c_str()));
}

Bytes budget_to_hold_all() { return limit_to_hold(read_state(), Ledger::instance().spill.used()); }

void forget_stall_history() {
  g_history = {};
  g_first = g_last = {};
  g_thread = g_last_thread = 0;
}

}  // namespace oversub::host
