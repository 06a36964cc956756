#include "insight/thrash_warning.h"

#include <sys/resource.h>

#include <atomic>
#include <utility>

#include "common/notice.h"
#include "host/arrays.h"
#include "insight/holders.h"
#include "policy/thrashing.h"

namespace oversub::insight {
namespace {

// A longer pause between evictions is the program's own.
constexpr Duration kLongestWaitForDisk = 1s;

constinit std::atomic<bool> g_has_warned{false};
constinit std::atomic<Duration> g_host_patience{10s};

Duration time_in_user_code() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return std::chrono::seconds(usage.ru_utime.tv_sec) +
         std::chrono::microseconds(usage.ru_utime.tv_usec);
}

}  // namespace

bool claim_thrash_warning() { return !g_has_warned.exchange(true); }

// Page faults do not say how long they took, or how much of the page was used. So the program is
// taken to wait whenever it runs no code, and to use all that it brings in.
void note_host_eviction(Bytes bytes) {
  static constinit ThrashMeter meter;
  static constinit PagingTotals totals{};
  static constinit Duration worked{};
  if (g_has_warned) return;
  const Duration passed = since(std::exchange(totals.at, Clock::now()));
  const Duration worked_before = std::exchange(worked, time_in_user_code());
  if (passed < kLongestWaitForDisk) totals.stalled += passed - (worked - worked_before);
  totals.used = totals.from_spill += bytes;

  const Bytes in_files = host::Arrays::instance().in_files;
  const auto verdict = meter.judge(totals, in_files, in_files, g_host_patience);
  if (!verdict || !claim_thrash_warning()) return;
  notice(with_host_holders(host::Message(
      "the job is thrashing: in the last %.0f s, its %s of host arrays came from the disk %lu "
      "times over, and it mostly waited. %s, or go through the arrays in order and fewer times",
      seconds(totals.at - verdict->since.at), format_bytes(in_files).c_str(),
      (totals.from_spill - verdict->since.from_spill) / in_files, host_cure())));
}

void set_host_patience(Duration patience) { g_host_patience = patience; }

}  // namespace oversub::insight
