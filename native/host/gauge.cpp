#include "host/gauge.h"

#include <sys/mman.h>

#include <new>

#include "host/arrays.h"
#include "host/footprint.h"
#include "host/proc_file.h"
#include "ledger/ledger.h"

namespace oversub::host {
namespace {

using namespace std::chrono_literals;

// Written by the first process, in memory that it shares with its forks.
struct Tree {
  std::atomic<Bytes> limit;
  std::atomic<Bytes> held;
  std::atomic<Clock::time_point> written_at;
};

constinit FootprintMeter g_meter;
constinit std::atomic<Bytes> g_birth_room{0};
constinit std::atomic<Bytes> g_children{0};
constinit std::atomic<Bytes> g_usual_slack{0};
constinit std::atomic<std::int64_t> g_cached_less_file_pages{0};
constinit std::atomic<Tree*> g_tree{nullptr};
constinit bool g_forked = false;

void exchange_with_tree(Tree& tree, State& state) {
  if (!g_forked) {
    tree.limit = state.limit;
    tree.held = state.held;
    tree.written_at = Clock::now();
  } else if (Clock::now() - tree.written_at.load() < 2s) {
    state.limit = tree.limit;
    state.others = excess(tree.held, state.held);
    state.held += state.others;
  }
}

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
              .held = footprint.held + g_children,
              .others = g_children,
              .swapped = footprint.swapped,
              .chunks = g_forked ? 0 : ledger.host.charged(),
              .cached = std::min<Bytes>(std::max<std::int64_t>(estimate, 0), in_files),
              .file_pages = footprint.file_pages,
              .has_files = in_files > 0,
              .is_forked = g_forked};
  if (Tree* tree = g_tree) exchange_with_tree(*tree, state);
  const Plan plan = plan_for(state);
  const Bytes yielding = excess(state.cached, plan.streaming);
  ledger.host.set_observed(state.held + state.cached - yielding, yielding);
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

void set_children(Bytes bytes) { g_children = bytes; }

void set_forked() {
  g_forked = true;
  g_children = 0;
  Ledger::instance().host_slack = g_usual_slack.load();
  Ledger::instance().host_cpu_mapped = 0;
}

void recount_driver_pages(Bytes change) { g_meter.recount_driver_pages(change); }

Bytes usual_slack() { return g_usual_slack; }

void set_surveyed(Bytes cached, Bytes file_pages) {
  g_cached_less_file_pages = static_cast<std::int64_t>(cached - file_pages);
}

bool may_have_unknown_pins() {
  bool pins = false;
  for_each_line("/proc/self/status", [&](std::string_view line) {
    pins |= number_after("VmPin:", line).value_or(0) > 0;
  });
  // The GPU driver's pins are not in that figure.
  if (!Ledger::instance().host_pins_reported && has_gpu_driver()) {
    for_each_line("/proc/self/maps", [&](std::string_view line) {
      pins |= line.find(" /dev/nvidia") != line.npos || line.find(" /dev/dxg") != line.npos;
    });
  }
  return pins;
}

void share_with_forks() {
  void* page =
      mmap(nullptr, sizeof(Tree), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page != MAP_FAILED) g_tree = new (page) Tree{};
}

}  // namespace oversub::host
