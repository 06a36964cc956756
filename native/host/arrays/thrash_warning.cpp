#include "host/arrays/thrash_warning.h"

#include <sys/resource.h>

#include <atomic>
#include <utility>

#include "base/notice.h"
#include "base/observers.h"
#include "budget/limit_cause.h"
#include "host/arrays/arrays.h"
#include "policy/thrashing.h"

namespace oversub::host {
namespace {

// A longer pause between evictions is the program's own.
constexpr Duration kLongestWaitForDisk = 1s;

constinit std::atomic<Duration> g_host_patience{10s};

Duration time_in_user_code() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return std::chrono::seconds(usage.ru_utime.tv_sec) +
         std::chrono::microseconds(usage.ru_utime.tv_usec);
}

}  // namespace

// Page faults do not say how long they took, or how much of the page was used. So the program is
// taken to wait whenever it runs no code, and to use all that it brings in.
void note_host_eviction(Bytes bytes) {
  static constinit ThrashMeter meter;
  static constinit PagingTotals totals{};
  static constinit Duration worked{};
  if (has_warned_of_thrashing()) return;
  const Duration passed = since(std::exchange(totals.at, Clock::now()));
  const Duration worked_before = std::exchange(worked, time_in_user_code());
  if (passed < kLongestWaitForDisk) totals.stalled += passed - (worked - worked_before);
  totals.used = totals.from_spill += bytes;

  const Bytes in_files = Arrays::instance().in_files;
  const auto verdict = meter.judge(totals, in_files, in_files, g_host_patience);
  if (!verdict || !claim_thrash_warning()) return;
  notice(with_host_holders(Message(
      "the job is thrashing: in the last %.0f s, its %s of host arrays came from the disk %lu "
      "times over, and it mostly waited. %s, or go through the arrays in order and fewer times",
      seconds(totals.at - verdict->since.at), format_bytes(in_files).c_str(),
      (totals.from_spill - verdict->since.from_spill) / in_files, host_cure())));
}

void set_host_patience(Duration patience) { g_host_patience = patience; }

}  // namespace oversub::host
