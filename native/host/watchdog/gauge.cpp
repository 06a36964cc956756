#include "host/watchdog/gauge.h"

#include "base/proc_file.h"
#include "budget/budget_table.h"
#include "budget/ledger.h"
#include "host/arrays/arrays.h"
#include "host/watchdog/footprint.h"
#include "host/watchdog/turns.h"
#include "host/watchdog/usage_exchange.h"

namespace oversub::host {
namespace {

constinit FootprintMeter g_meter;
constinit std::atomic<Bytes> g_birth_room{0};
constinit std::atomic<Bytes> g_usual_slack{0};
constinit std::atomic<std::int64_t> g_cached_less_file_pages{0};
constinit std::atomic<Bytes> g_cached_here{0}, g_size_elsewhere{0};

}  // namespace

State read_state() {
  Ledger& ledger = Ledger::instance();
  const Arrays& arrays = Arrays::instance();
  const Footprint footprint = g_meter.read();
  const Bytes in_files = arrays.in_files;
  if (in_files == 0) set_surveyed(0, footprint.file_pages);
  const std::int64_t estimate = g_cached_less_file_pages + footprint.file_pages;

  State state{.limit = ledger.host.limit(),
              .slack = ledger.host_slack,
              .swapped = footprint.swapped,
              .chunks = ledger.host.charged(),
              .cached = std::min<Bytes>(std::max<std::int64_t>(estimate, 0), in_files),
              .file_pages = footprint.file_pages,
              .granted_window = granted_window(),
              .has_files = in_files > 0};
  state.quick_to_come = arrays.quick_to_come;
  state.in_files_of_others = std::min<Bytes>(g_size_elsewhere, in_files);
  state.cached_by_others = std::min(excess(state.cached, g_cached_here), state.in_files_of_others);
  exchange_usage(footprint, state);
  const Plan plan = plan_for(state);
  const Bytes cached = state.cached - state.cached_by_others;
  const Bytes yielding = excess(cached, plan.streaming);
  ledger.host.set_observed(state.own_held() + cached - yielding, yielding);
  g_birth_room = excess(plan.birth_share, state.held);
  return state;
}

Bytes birth_room() { return g_birth_room; }

void set_limit(Bytes limit) {
  Ledger& ledger = Ledger::instance();
  const Bytes slack = limit / 32;
  ledger.host_slack += slack - g_usual_slack.exchange(slack);
  ledger.host.set_limit(limit);
}

void recount_driver_pages(Bytes change) { g_meter.recount_driver_pages(change); }

Bytes usual_slack() { return g_usual_slack; }

void set_surveyed(Bytes cached, Bytes file_pages) {
  g_cached_less_file_pages = static_cast<std::int64_t>(cached - file_pages);
}

void set_counted_elsewhere(Bytes cached_here, Bytes size_elsewhere) {
  g_cached_here = cached_here;
  g_size_elsewhere = size_elsewhere;
}

bool may_have_unknown_pins() {
  bool pins = read_memory_status().pinned > 0;
  // The GPU driver's pins are not in that figure.
  if (!Ledger::instance().host_pins_reported && has_gpu_driver()) {
    for_each_line("/proc/thread-self/maps", [&](std::string_view line) {
      pins |= line.find(" /dev/nvidia") != line.npos || line.find(" /dev/dxg") != line.npos;
    });
  }
  return pins;
}

void reset_gauge_after_fork() {
  Ledger& ledger = Ledger::instance();
  ledger.host.start_over();
  ledger.spill.start_over();
  ledger.host_slack = g_usual_slack.load();
  ledger.host_cpu_mapped = ledger.host_in_rss = ledger.host_managed = ledger.host_overflow = 0;
  ledger.evictor_at_disk.stop();
  g_meter.forget_driver_pages();
  forget_usage_after_fork();
  forget_turn_after_fork();
  const Footprint inherited = g_meter.read();
  set_surveyed(0, inherited.file_pages);
  set_counted_elsewhere(0, Arrays::instance().in_files);
  leave_slot_to_parent(inherited.anonymous);
}

}  // namespace oversub::host
