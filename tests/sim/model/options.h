// The SIM_* environment variables, read once.
#pragma once

#include <cstdint>

namespace sim {

// A whole number, with an optional binary suffix K, M or G. Aborts on anything else.
uint64_t number_from_environment(const char* name, uint64_t fallback);

struct Options {
  uint64_t device_memory = number_from_environment("SIM_DEVICE_MEMORY", 1ull << 30);
  uint64_t host_memory = number_from_environment("SIM_HOST_MEMORY", 2ull << 30);
  uint64_t context_memory = number_from_environment("SIM_CONTEXT_MEMORY", 0);
  int device_count = number_from_environment("SIM_DEVICE_COUNT", 1);
  int driver_version = number_from_environment("SIM_DRIVER_VERSION", 13000);
  uint64_t seed = number_from_environment("SIM_SEED", 0);
  uint64_t latency_us = number_from_environment("SIM_LATENCY_US", 400);
  uint64_t bus_speed = number_from_environment("SIM_BUS_SPEED", 0);
  bool vmm = number_from_environment("SIM_VMM", 1);
  bool host_numa = number_from_environment("SIM_HOST_NUMA", 1);
  int numa_nodes = number_from_environment("SIM_NUMA_NODES", 1);
  int nearest_node = number_from_environment("SIM_NEAREST_NODE", 0);
  uint64_t refused_nodes = number_from_environment("SIM_REFUSED_NODES", 0);  // A bit for each.
  bool peer_access = number_from_environment("SIM_PEER_ACCESS", 1);
  bool exports = number_from_environment("SIM_EXPORTS", 1);
  bool managed = number_from_environment("SIM_MANAGED", 1);
  bool concurrent_managed = number_from_environment("SIM_CONCURRENT_MANAGED", 1);
  bool ignore_callback_changes = number_from_environment("SIM_IGNORE_CALLBACK_CHANGES", 0);
  bool cupti_taken = number_from_environment("SIM_CUPTI_TAKEN", 0);
};

const Options& options();

[[noreturn]] void reject_variable(const char* name);

}  // namespace sim
