#include "base/proc_file.h"
#include "budget/limit_cause.h"
#include "budget/members.h"
#include "gpu/registry.h"
#include "host/arrays/arrays.h"
#include "host/watchdog/gauge.h"
#include "observe/attribution/breakdown.h"
#include "observe/attribution/host_registry.h"

namespace oversub::attribution {
namespace {

Bytes machine_memory() {
  return static_cast<Bytes>(sysconf(_SC_PHYS_PAGES)) * static_cast<Bytes>(getpagesize());
}

std::string describe_others() {
  const Member largest = largest_other_member();
  if (largest.pid == 0) return "of the same budget";
  return "of the same budget; process " + std::to_string(largest.pid) + " has " +
         format_bytes(largest.host);
}

// Takes up to `wanted` out of `pile`.
Bytes take_from(Bytes& pile, Bytes wanted) {
  const Bytes taken = std::min(pile, wanted);
  pile -= taken;
  return taken;
}

// `mapped` is what it holds that is neither anonymous nor a cache of files.
void add_own_pages(Breakdown& host, MemoryStatus resident, Bytes mapped) {
  using enum Part::Basis;
  // Drivers differ in which kind of page a pinned buffer shows as.
  for (const auto& [library, size] : pinned_by_library()) {
    const Bytes among_mapped = take_from(mapped, size);
    host.add("pinned by " + std::string(library),
             among_mapped + take_from(resident.anonymous, size - among_mapped), kMeasured,
             "in use, or cached in its pool");
  }
  const host::Arrays& arrays = host::Arrays::instance();
  host.add("host arrays", take_from(resident.anonymous, excess(arrays.ordinary, arrays.untouched)),
           kEstimated, "blocks from 128 KiB up");
  host.add("other heap", resident.anonymous, kMeasured, "Python objects, libraries' data, stacks");
  host.add("shared and driver pages", mapped, kMeasured);
  host.add("page tables", resident.tables, kMeasured);
  host.add("swap", resident.swapped, kMeasured);
}

}  // namespace

Breakdown host_breakdown() {
  using enum Part::Basis;
  const Ledger& ledger = Ledger::instance();
  host::Arrays& arrays = host::Arrays::instance();
  if (const host::Arrays::Lock lock; true) arrays.recount_untouched(host::Arrays::Zeros::kAll);
  host::recount_driver_pages(kMiB);
  const host::State state = host::read_state();
  MemoryStatus resident = read_memory_status();
  const bool frames_are_in_rss = take_from(resident.anonymous, ledger.host_in_rss) > 0;
  const char* pinned = frames_are_in_rss ? "pinned" : "pinned, and in no RSS";

  const bool has_budget = state.limit > 0;
  Breakdown host{"Host", -1, state.used(), has_budget ? state.limit : machine_memory(),
                 has_budget ? std::string("the count for ") + host_limit_name() : "/proc"};
  Bytes chunks = state.chunks, spare = 0;
  GpuRegistry::instance().for_each_pager(
      [&](Pager& pager) { spare += pager.frames().spare_on_host; });
  host.add("managed memory", take_from(chunks, ledger.host_managed), kMeasured,
           "at its whole size, wherever it is");
  spare = take_from(chunks, spare);
  host.add("paged GPU data", chunks, kMeasured, pinned);
  host.add("oversub's spare frames", spare, kMeasured, pinned);
  host.add("host arrays in files", state.cached, kEstimated,
           "the part of " + format_bytes(arrays.in_files) + " that is in RAM");
  const Bytes counted = resident.anonymous + resident.tables + resident.swapped;
  add_own_pages(host, resident, excess(state.held, state.others + counted));
  host.add("other processes", state.others + state.other_processes.cached, kMeasured,
           describe_others());
  host.add_remainder(format_bytes(excess(state.file_pages, state.cached)) +
                     " of libraries and mapped files is in RSS too, and is not counted");
  return host;
}

}  // namespace oversub::attribution
