// A context's stack, heap and printf buffer, and the identity by which NVML knows a device.
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "api/call.h"
#include "model/physical.h"

namespace sim {

void raise_limit(Context& context, CUlimit limit, size_t value) {
  constexpr size_t kResidentThreads = 4 * 1024;
  size_t& current = context.limits.at(limit);
  if (value <= current) return;
  const size_t growth = (value - current) * (limit == CU_LIMIT_STACK_SIZE ? kResidentThreads : 1);
  require(growth <= free_bytes(context.device), CUDA_ERROR_OUT_OF_MEMORY);
  charge_physical(context.device, growth);
  current = value;
}

SIM_CALL(cuCtxGetLimit, kContext, pvalue, limit) {
  require(current_context().limits.contains(limit), CUDA_ERROR_UNSUPPORTED_LIMIT);
  out(pvalue) = current_context().limits[limit];
}

SIM_CALL(cuCtxSetLimit, kContext, limit, value) {
  Context& context = current_context();
  require(context.limits.contains(limit), CUDA_ERROR_UNSUPPORTED_LIMIT);
  if (value < context.limits[limit]) not_modelled("lowering a limit");
  raise_limit(context, limit, value);
}

// Each process has GPUs of its own, unless it names the same machine as another.
SIM_CALL(cuDeviceGetUuid_v2, kInit, uuid, dev) {
  require_device(dev);
  const char* name = std::getenv("SIM_MACHINE");
  const uint64_t machine = name ? std::hash<std::string>()(name) : getpid();
  out(uuid) = {};
  std::memcpy(uuid->bytes, &machine, sizeof machine);
  uuid->bytes[15] = static_cast<char>(dev);
}

}  // namespace sim
