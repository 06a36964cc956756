// What tests can read through simCounter. Guarded by the driver's lock.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "model/lock.h"

namespace sim {

struct Counters {
  uint64_t device_bytes, device_peak;  // Physical memory, on all devices together.
  uint64_t host_bytes, host_peak;      // Pinned memory and HOST_NUMA handles.
  uint64_t copied_to_device, copied_to_host, copied_on_device, copied_on_host;
  uint64_t bus_bytes;  // Host memory that kernels and memsets read or wrote.
  uint64_t kernels, event_records, context_syncs, faults;
  uint64_t managed_bytes, managed_peak;  // Allocated.
  uint64_t managed_host_bytes;           // The host pages that managed memory has come to hold.
  uint64_t migrated_to_device, migrated_to_host, managed_faults;
  uint64_t driver_evicted;  // Managed data that the driver chose to take off the GPU.
  std::map<std::string, uint64_t, std::less<>> calls;
};

inline Counters& counters() { return immortal<Counters>(); }

}  // namespace sim
