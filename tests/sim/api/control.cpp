// The functions by which tests steer and observe the simulated driver.
#include <atomic>
#include <string_view>

#include "model/counters.h"
#include "model/failures.h"

namespace sim {

// A field of Counters, or an exported function's name for the number of its calls; -1 if unknown.
SIM_EXPORT int64_t simCounter(const char* text) {
  Locked locked;
  std::string_view name = text;
  if (name.starts_with("cu")) return counters().calls[text];
#define COUNTER(field) \
  if (name == #field) return counters().field
  COUNTER(device_bytes);
  COUNTER(device_peak);
  COUNTER(host_bytes);
  COUNTER(host_peak);
  COUNTER(copied_to_device);
  COUNTER(copied_to_host);
  COUNTER(copied_on_device);
  COUNTER(copied_on_host);
  COUNTER(bus_bytes);
  COUNTER(kernels);
  COUNTER(event_records);
  COUNTER(context_syncs);
  COUNTER(faults);
  COUNTER(managed_bytes);
  COUNTER(managed_peak);
  COUNTER(managed_host_bytes);
  COUNTER(migrated_to_device);
  COUNTER(migrated_to_host);
  COUNTER(managed_faults);
  COUNTER(driver_evicted);
#undef COUNTER
  return -1;
}

// Zeroes the totals, and lowers the peaks to what is in use.
SIM_EXPORT void simResetCounters() {
  Locked locked;
  Counters& all = counters();
  all = Counters{.device_bytes = all.device_bytes,
                 .device_peak = all.device_bytes,
                 .host_bytes = all.host_bytes,
                 .host_peak = all.host_bytes,
                 .managed_bytes = all.managed_bytes,
                 .managed_peak = all.managed_bytes,
                 .managed_host_bytes = all.managed_host_bytes};
}

SIM_EXPORT void simFail(const char* function, uint64_t nth, CUresult status, uint64_t times) {
  Locked locked;
  plan_failure(function, nth, status, times);
}

// Python has no atomic access to a word that running work reads or writes.
SIM_EXPORT uint32_t simLoadFlag(uint32_t* flag) { return std::atomic_ref(*flag).load(); }

SIM_EXPORT void simStoreFlag(uint32_t* flag, uint32_t value) {
  std::atomic_ref<uint32_t>{*flag}.store(value);
}

}  // namespace sim
