#pragma once

#include <cuda.h>

#include <optional>
#include <string>

#include "base/bytes.h"
#include "driver/nvml.h"
#include "observe/attribution/sites.h"

// What the process's contexts take of each GPU, beside its allocations. Thread-safe.
namespace oversub::insight {

struct ContextLimits {
  Bytes stack = 0;  // For each thread.
  Bytes heap = 0;
  Bytes printf = 0;
};

struct ContextCosts {
  int own_contexts = 0;  // Beside the primary one.
  const Site* opened_at = nullptr;
  std::optional<Bytes> used_at_first;  // Of the GPU, by everyone, once the context was made.
  // What it took and what others held, if NVML was read then.
  std::optional<Bytes> at_first;
  std::optional<Bytes> of_others_at_first;
  bool at_first_is_exact = false;

  std::optional<ContextLimits> first_limits;
  ContextLimits limits;
  std::string stack_cause;  // Empty while the stack has its first size.
  Bytes code = 0;
  Bytes heap = 0;  // The driver allocates it when a kernel that calls malloc is first launched.
  bool has_launched = false;
};

void watch_contexts();

struct ContextState : ContextCosts {
  // The driver's figures, if it could be asked.
  std::optional<Bytes> free, total;
  Bytes cached_by_driver = 0;  // In its stream-ordered pool.
};

// Nothing if the process has no context there. Creates none.
std::optional<ContextState> context_state(CUdevice device);

// What NVML lists for this process, if it can be told from the others.
std::optional<unsigned> own_pid_in(const NvmlReading& reading);

// For code_loads.cpp. The context is current.
ContextLimits current_limits();
void note_load(CUdevice device, const ContextLimits& before, const ContextLimits& after,
               const std::string& cause, std::optional<std::int64_t> growth, bool is_launch);

}  // namespace oversub::insight
