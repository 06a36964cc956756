#include "observe/trace/readings.h"

#include "base/proc_file.h"
#include "budget/ledger.h"
#include "gpu/registry.h"
#include "host/arrays/disk_traffic.h"
#include "host/arrays/stall_warning.h"
#include "host/arrays/stalls.h"
#include "host/malloc/malloc_hooks.h"

namespace oversub::trace {

Reading take_reading() {
  const MemoryStatus own = read_memory_status();
  const Ledger& ledger = Ledger::instance();
  // Without a watchdog, nothing tells the ledger what the program itself holds.
  const Bytes unobserved = ledger.host.observed() ? 0 : own.anonymous + own.shared + own.swapped;
  const Bytes host = ledger.host.own() + unobserved;
  const PagerStats gpu = GpuRegistry::instance().stats();
  const double for_arrays = host::seconds_stalled();
  const double stalled = gpu.stalled_seconds + for_arrays;

  Reading reading{
      {.host = host,
       .host_limit = ledger.host.limit(),
       .host_peak = std::max(host, ledger.host.own_peak()),
       .host_chunks = ledger.host.charged(),
       .host_others = ledger.host.others(),
       .swap = own.swapped,
       .spill = ledger.spill.own(),
       .spill_limit = ledger.spill.limit(),
       .spill_peak = ledger.spill.own_peak(),
       .spill_others = ledger.spill.others(),
       .allocated = gpu.allocated,
       .to_device = gpu.moved.to_device,
       .to_host = gpu.moved.to_host,
       .to_spill = gpu.moved.to_spill,
       .from_spill = gpu.moved.from_spill,
       .stalled = static_cast<std::uint64_t>(stalled * 1e9),
       .arrays_read = host::disk_traffic().read,
       .arrays_written = host::disk_traffic().written,
       .arrays_stalled = static_cast<std::uint64_t>(for_arrays * 1e9),
       .budget_to_hold_all = host::malloc_is_hooked() ? host::budget_to_hold_all() : 0}};
  const auto add = [&](int device, const PagerStats& stats) {
    reading.gpus.push_back({device, stats.device_used, stats.device_limit, stats.device_peak});
  };
  if (GpuRegistry::instance().managed()) {
    add(0, gpu);  // Managed memory serves one GPU, and shares it with that GPU's pager.
  } else {
    GpuRegistry::instance().for_each_pager(
        [&](Pager& pager) { add(pager.gpu().device(), pager.stats()); });
  }
  return reading;
}

}  // namespace oversub::trace
