// The calls in which the driver takes GPU memory of its own accord: loading code, a kernel's first
// launch, and setting a limit. It reports none of that, so the GPU's free memory is read around
// them.
#include <array>
#include <set>

#include "base/fast_thread_local.h"
#include "driver/call_params.h"
#include "gpu/pagers.h"
#include "intercept/hook.h"
#include "observe/attribution/contexts.h"
#include "observe/attribution/guarded.h"
#include "observe/attribution/observers.h"
#include "observe/attribution/origin.h"
#include "observe/attribution/symbols.h"

namespace oversub::insight {
namespace {

// Readings may take this long at the start, and after that a share of the time.
constexpr Duration kFirstReadings = 50ms;
constexpr int kShareOfTime = 500;

struct Reading {
  CUdevice device;
  ContextLimits limits;
  std::optional<Bytes> free;
  Bytes paging;  // Changes whenever the pager may have taken or freed memory.
};

struct LoadUnderWay {
  Reading before;
  CUfunction launched;
};
// Not the thing itself: this library's thread-local storage must stay small.
OVERSUB_FAST_THREAD_LOCAL LoadUnderWay* t_load = nullptr;

struct UsedCode {
  std::set<std::uintptr_t> keys;
};
// Spares a launch the lock.
constinit std::array<std::atomic<std::uintptr_t>, 4096> g_lately_used{};

std::optional<Bytes> read_free_memory() {
  static const Instant first = Clock::now();
  static std::atomic<Duration::rep> spent{0};
  const Instant start = Clock::now();
  if (Duration(spent) > kFirstReadings + (start - first) / kShareOfTime) return std::nullopt;
  std::size_t free, total;
  const CUresult status = driver().cuMemGetInfo(&free, &total);
  spent += since(start).count();
  return status == CUDA_SUCCESS ? std::optional(free) : std::nullopt;
}

std::optional<Reading> take_reading() {
  Reading reading{};
  if (driver().cuCtxGetDevice(&reading.device) != CUDA_SUCCESS) return std::nullopt;
  reading.limits = current_limits();
  reading.free = read_free_memory();
  if (Pager* pager = pagers().of_device(reading.device)) {
    const PagerStats stats = pager->stats();
    reading.paging = stats.device_used + stats.moved.to_device;
  }
  return reading;
}

void begin_load(CUcontext context, CUfunction launched) {
  if (!context) return;
  const OwnCalls own;
  if (const auto reading = take_reading()) t_load = new LoadUnderWay{*reading, launched};
}

std::string kernel_name(CUfunction function) {
  const char* name = nullptr;
  if (driver().cuFuncGetName(&name, function) != CUDA_SUCCESS) {
    driver().cuKernelGetName(&name, reinterpret_cast<CUkernel>(function));
  }
  return printable(demangled(name ? name : "?"));
}

void end_load(const hook::ObservedCall& call, const void*) {
  if (!t_load) return;
  const std::unique_ptr<LoadUnderWay> load(std::exchange(t_load, nullptr));
  const OwnCalls own;
  const Reading& before = load->before;
  const std::optional<Reading> after = take_reading();
  if (!after || after->limits.stack == 0) return;

  const bool comparable = before.free && after->free && before.paging == after->paging;
  std::optional<std::int64_t> growth;
  if (comparable) growth = *before.free - *after->free;
  std::string cause;
  if (after->limits.stack != before.limits.stack) {
    cause = (load->launched ? "the kernel " + kernel_name(load->launched) : call.name) + ", at " +
            find_origin().site->label;
  }
  note_load(before.device, before.limits, after->limits, cause, growth, load->launched != nullptr);
}

// `use` tells the uses of one handle apart.
bool is_first_use(CUcontext context, const void* handle, std::uintptr_t use = 0) {
  const auto key =
      reinterpret_cast<std::uintptr_t>(handle) ^ reinterpret_cast<std::uintptr_t>(context) ^ use;
  auto& slot = g_lately_used[hash_to_12_bits(key)];
  if (slot.load(std::memory_order_relaxed) == key) return false;
  slot.store(key, std::memory_order_relaxed);
  return Guarded<UsedCode>()->keys.insert(key).second;
}

template <class Params>
void enter_launch(const hook::ObservedCall& call, const void* params) {
  const CUfunction function = static_cast<const Params*>(params)->f;
  if (is_first_use(call.context, function)) begin_load(call.context, function);
}

// Some libraries look a kernel up before every launch, and only the first time loads anything.
template <class Params, auto kHandle>
void enter_lookup(const hook::ObservedCall& call, const void* erased) {
  const Params& params = *static_cast<const Params*>(erased);
  std::uintptr_t use = 1;
  if constexpr (requires { params.name; }) {
    use = std::hash<std::string_view>()(params.name ? params.name : "");
  }
  if (is_first_use(call.context, params.*kHandle, use)) begin_load(call.context, nullptr);
}

void enter_load(const hook::ObservedCall& call, const void*) { begin_load(call.context, nullptr); }

// Handles are reused once their code is unloaded.
void enter_unload(const hook::ObservedCall& call, const void*) {
  Guarded<UsedCode>()->keys.clear();
  for (auto& slot : g_lately_used) slot.store(0, std::memory_order_relaxed);
  begin_load(call.context, nullptr);
}

}  // namespace

void watch_code_loads() {
#define OVERSUB_AROUND(name, enter) \
  hook::observe(CUPTI_DRIVER_TRACE_CBID_##name, {enter, end_load, 0})
#define OVERSUB_AROUND_LAUNCH(name)                  \
  OVERSUB_AROUND(name, enter_launch<name##_params>); \
  OVERSUB_AROUND(name##_ptsz, enter_launch<name##_params>)
#define OVERSUB_AROUND_LOOKUP(name, handle) \
  OVERSUB_AROUND(name, (enter_lookup<name##_params, &name##_params::handle>))
  OVERSUB_AROUND_LAUNCH(cuLaunchKernel);
  OVERSUB_AROUND_LAUNCH(cuLaunchKernelEx);
  OVERSUB_AROUND_LAUNCH(cuLaunchCooperativeKernel);
  OVERSUB_AROUND(cuModuleLoad, enter_load);
  OVERSUB_AROUND(cuModuleLoadData, enter_load);
  OVERSUB_AROUND(cuModuleLoadDataEx, enter_load);
  OVERSUB_AROUND(cuModuleLoadFatBinary, enter_load);
  OVERSUB_AROUND_LOOKUP(cuModuleGetFunction, hmod);
  OVERSUB_AROUND_LOOKUP(cuLibraryGetModule, library);
  OVERSUB_AROUND_LOOKUP(cuKernelGetFunction, kernel);
  OVERSUB_AROUND(cuCtxSetLimit, enter_load);
  OVERSUB_AROUND(cuModuleUnload, enter_unload);
  OVERSUB_AROUND(cuLibraryUnload, enter_unload);
#undef OVERSUB_AROUND_LOOKUP
#undef OVERSUB_AROUND_LAUNCH
#undef OVERSUB_AROUND
}

}  // namespace oversub::insight
