#include "observe/attribution/contexts.h"

#include <unistd.h>

#include <map>

#include "base/fork_handlers.h"
#include "driver/call_params.h"
#include "driver/driver.h"
#include "intercept/hook.h"
#include "observe/attribution/guarded.h"
#include "observe/attribution/host_registry.h"
#include "observe/attribution/origin.h"

namespace oversub::attribution {
namespace {

// More than this in one call is somebody else's doing.
constexpr std::int64_t kMostCodeInOneLoad = 256 * kMiB;
constexpr std::int64_t kSlop = 2 * kMiB;

struct GpuContexts {
  ContextCosts costs;
  CUcontext primary = nullptr;
  bool is_opening = false;
  std::optional<NvmlReading> before_opening;
};

struct ContextTable : EmptyAfterFork {
  std::map<CUdevice, GpuContexts> gpus;
  std::map<CUcontext, CUdevice> own;  // Those that are not primary.
};

constinit std::atomic<unsigned> g_nvml_pid{0};
// We must not be inside a context while the program destroys it.
constinit std::mutex g_visiting;
constinit std::atomic<int> g_closings{0};

bool has_primary(CUdevice device) {
  unsigned flags;
  int active = 0;
  driver().cuDevicePrimaryCtxGetState(device, &flags, &active);
  return active != 0;
}

void before_opening(CUdevice device) {
  const OwnCalls own;
  // Starting NVML takes as long as making the context does.
  std::optional<NvmlReading> reading = records_every_block() ? read_nvml(device) : std::nullopt;
  const Guarded<ContextTable> table;
  GpuContexts& gpu = table->gpus[device];
  gpu.before_opening = std::move(reading);
  gpu.is_opening = true;
}

// In a container NVML gives the host's ids, and ours is the one that has just appeared.
void recognise_own_pid(const NvmlReading& before, NvmlReading after) {
  std::erase_if(after.processes, [&](auto& each) { return before.processes.contains(each.first); });
  if (g_nvml_pid == 0 && after.processes.size() == 1) g_nvml_pid = after.processes.begin()->first;
}

std::optional<Bytes> used_in(CUcontext context) {
  const InContext current(context);
  std::size_t free, total;
  if (driver().cuMemGetInfo(&free, &total) != CUDA_SUCCESS) return std::nullopt;
  return total - free;
}

// `context` is null if it failed.
void after_opening(CUdevice device, CUcontext context) {
  std::optional<NvmlReading> before;
  {
    const Guarded<ContextTable> table;
    GpuContexts& gpu = table->gpus[device];
    if (!std::exchange(gpu.is_opening, false) || !context) return;
    before = std::move(gpu.before_opening);
  }
  const OwnCalls own;
  const Site* site = find_origin().site;
  const std::optional<Bytes> used = used_in(context);
  std::optional<NvmlReading> after = before ? read_nvml(device) : std::nullopt;
  if (after) recognise_own_pid(*before, *after);

  const Guarded<ContextTable> table;
  ContextCosts& costs = table->gpus[device].costs;
  if (!costs.opened_at) costs.opened_at = site, costs.used_at_first = used;
  if (!after) return;
  const std::optional<unsigned> pid = own_pid_in(*after);
  costs.at_first =
      costs.at_first.value_or(0) + (pid ? excess(after->processes[*pid], before->processes[*pid])
                                        : excess(after->used, before->used));
  costs.at_first_is_exact = pid.has_value();
  if (!costs.of_others_at_first) costs.of_others_at_first = before->used;
}

void begin_closing() {
  std::lock_guard lock(g_visiting);
  ++g_closings;
}

void forget_context(CUcontext context, CUdevice device) {
  remove_allocations_of(context);
  remove_pinned_of(context);
  const Guarded<ContextTable> table;
  GpuContexts& gpu = table->gpus[device];
  table->own.erase(context) ? void(--gpu.costs.own_contexts) : void(gpu.primary = nullptr);
  if (!gpu.primary && gpu.costs.own_contexts == 0) gpu.costs = {};
}

void watch_primary_contexts() {
  const auto retaining = [](auto&, auto& params) {
    if (!has_primary(params.dev)) before_opening(params.dev);
  };
  const auto retained = [](auto& call, auto& params) {
    after_opening(params.dev, call.result == CUDA_SUCCESS ? *params.pctx : nullptr);
    if (call.result != CUDA_SUCCESS) return;
    Guarded<ContextTable>()->gpus[params.dev].primary = *params.pctx;
  };
  OVERSUB_OBSERVE(cuDevicePrimaryCtxRetain, retaining, retained);

  const auto releasing = [](auto&, auto& params) {
    const OwnCalls own;
    // It may have been made before we started.
    if (CUcontext primary = primary_context(params.dev)) {
      Guarded<ContextTable>()->gpus[params.dev].primary = primary;
    }
    note_possible_peak();
    begin_closing();
  };
  const auto released = [](auto&, auto& params) {
    --g_closings;
    const CUcontext primary = Guarded<ContextTable>()->gpus[params.dev].primary;
    if (primary && !has_primary(params.dev)) forget_context(primary, params.dev);
  };
  OVERSUB_OBSERVE(cuDevicePrimaryCtxRelease_v2, releasing, released);
  OVERSUB_OBSERVE(cuDevicePrimaryCtxReset_v2, releasing, released);
}

void watch_own_contexts() {
  const auto creating = [](auto&, auto& params) { before_opening(params.dev); };
  const auto created = [](auto& call, auto& params) {
    after_opening(params.dev, call.result == CUDA_SUCCESS ? *params.pctx : nullptr);
    if (call.result != CUDA_SUCCESS) return;
    const Guarded<ContextTable> table;
    table->own[*params.pctx] = params.dev;
    ++table->gpus[params.dev].costs.own_contexts;
  };
  OVERSUB_OBSERVE(cuCtxCreate_v2, creating, created);
  OVERSUB_OBSERVE(cuCtxCreate_v3, creating, created);
  OVERSUB_OBSERVE(cuCtxCreate_v4, creating, created);

  const auto destroying = [](auto&, auto&) {
    note_possible_peak();
    begin_closing();
  };
  const auto destroyed = [](auto& call, auto& params) {
    std::optional<CUdevice> device;
    if (const Guarded<ContextTable> table; table->own.contains(params.ctx)) {
      device = table->own[params.ctx];
    }
    if (device && call.result == CUDA_SUCCESS) forget_context(params.ctx, *device);
    --g_closings;
  };
  OVERSUB_OBSERVE(cuCtxDestroy_v2, destroying, destroyed);
}

Bytes cached_in_default_pool(CUdevice device) {
  CUmemoryPool pool;
  if (!has_allocated_in_order()) return 0;  // Asking for the pool would make it.
  if (driver().cuDeviceGetDefaultMemPool(&pool, device) != CUDA_SUCCESS) return 0;
  cuuint64_t reserved = 0, used = 0;
  driver().cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
  driver().cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
  return excess(reserved, used);
}

void read_from_driver(CUcontext context, CUdevice device, ContextState& state) {
  const InContext current(context);
  if (std::size_t free, total; driver().cuMemGetInfo(&free, &total) == CUDA_SUCCESS) {
    state.free = free;
    state.total = total;
  }
  // A context that has faulted answers nothing.
  if (const ContextLimits now = current_limits(); now.stack > 0) {
    if (now.stack < state.limits.stack) state.stack_cause = "";
    state.limits = now;
  }
  state.cached_by_driver = cached_in_default_pool(device);
}

}  // namespace

void watch_contexts() {
  const auto in_child = [] {
    new (&g_visiting) std::mutex;
    g_nvml_pid = 0;
  };
  on_fork(ForkStage::kAttribution, {.in_child = in_child});
  watch_primary_contexts();
  watch_own_contexts();
}

std::optional<ContextState> context_state(CUdevice device) {
  const OwnCalls own;
  ContextState state;
  std::lock_guard lock(g_visiting);
  CUcontext context = g_closings == 0 ? primary_context(device) : nullptr;
  {
    const Guarded<ContextTable> table;
    static_cast<ContextCosts&>(state) = table->gpus[device].costs;
    for (const auto& [each, its_device] : table->own) {
      if (!context && its_device == device && g_closings == 0) context = each;
    }
  }
  if (!context) return std::nullopt;
  read_from_driver(context, device, state);
  return state;
}

std::optional<unsigned> own_pid_in(const NvmlReading& reading) {
  for (const unsigned pid : {g_nvml_pid.load(), static_cast<unsigned>(getpid())}) {
    if (reading.processes.contains(pid)) return pid;
  }
  // We have a context there, so a lone process is this one.
  if (reading.processes.size() == 1) return reading.processes.begin()->first;
  return std::nullopt;
}

ContextLimits current_limits() {
  const auto limit = [](CUlimit which) {
    std::size_t value = 0;
    driver().cuCtxGetLimit(&value, which);
    return value;
  };
  return {limit(CU_LIMIT_STACK_SIZE), limit(CU_LIMIT_MALLOC_HEAP_SIZE),
          limit(CU_LIMIT_PRINTF_FIFO_SIZE)};
}

void note_load(CUdevice device, const ContextLimits& before, const ContextLimits& after,
               const std::string& cause, std::optional<std::int64_t> growth, bool is_launch) {
  const std::int64_t stack_growth = (after.stack - before.stack) * resident_threads(device);
  const Guarded<ContextTable> table;
  ContextCosts& costs = table->gpus[device].costs;
  if (!costs.first_limits) costs.first_limits = before;
  costs.limits = after;
  costs.has_launched |= is_launch;
  if (stack_growth != 0) costs.stack_cause = cause;
  if (!growth) return;

  std::int64_t code = *growth - stack_growth;
  if (after.heap != before.heap) {
    costs.heap = std::max<std::int64_t>(costs.heap + code, 0);
    return;
  }
  // A heap of the usual size is no larger than some kernels' code, so only a close match counts.
  const std::int64_t heap = after.heap;
  const bool was_enlarged = after.heap > costs.first_limits->heap;
  if (costs.heap == 0 && code >= heap && (was_enlarged || (is_launch && code <= heap + kSlop))) {
    costs.heap = heap;
    code -= heap;
  }
  if (std::abs(code) > kMostCodeInOneLoad) return;
  costs.code = std::max<std::int64_t>(costs.code + code, 0);
}

}  // namespace oversub::attribution
