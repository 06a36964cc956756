#include "intercept/hook.h"

#include <cstring>

#include "base/exemption.h"
#include "base/fast_thread_local.h"
#include "base/notice.h"
#include "budget/ledger.h"
#include "driver/capabilities.h"
#include "driver/cupti.h"
#include "intercept/activity.h"
#include "intercept/call.h"
#include "intercept/operands/loaded_code.h"

namespace oversub::hook {
namespace {

struct State {
  State() {
    for (const auto add : {add_memory_handlers, add_pointer_handlers, add_launch_handlers,
                           add_copy_handlers, add_graph_handlers, add_stream_handlers,
                           add_code_handlers, add_managed_handlers, add_unknown_handlers}) {
      add(handlers);
    }
  }

  std::mutex mutex;
  Handlers handlers;
  std::optional<Cupti> cupti;
  std::string problem;
  std::string unseen;  // About the driver's calls that this CUPTI cannot report.
  std::atomic<bool> trusted{true};
};

State& state() {
  static State& instance = *new State;
  return instance;
}

// A list for each call, which only grows.
struct Watcher {
  Observer observer;
  const Watcher* next;
};
constinit std::atomic<const Watcher*> g_watchers[kCallIds];
constinit std::atomic<bool> g_observing_only{false};
constinit std::atomic<bool> g_observing_work{false};

// The outermost call's arguments, before a handler made them harmless.
struct SavedCall {
  const Watcher* watchers;  // Those that saw it enter.
  alignas(std::max_align_t) std::byte params[kLargestObservedParams];
};
OVERSUB_FAST_THREAD_LOCAL SavedCall t_saved{};

void show_entry(const Watcher* watchers, const CallbackData& data) {
  for (const Watcher* each = watchers; each; each = each->next) {
    const auto& [on_entry, on_exit, params_size, on_ready] = each->observer;
    if (on_entry) on_entry({data.function_name, data.context, CUDA_SUCCESS}, data.params);
    if (!on_exit) continue;
    t_saved.watchers = watchers;
    if (params_size > 0) std::memcpy(t_saved.params, data.params, params_size);
  }
}

void show_ready(const Watcher* watchers) {
  for (const Watcher* each = watchers; each; each = each->next) {
    if (each->observer.on_ready) each->observer.on_ready();
  }
}

void show_exit(const CallbackData& data, CUresult of_driver) {
  const ObservedCall call{data.function_name, data.context, *data.result,
                          *data.result == of_driver};
  for (auto* each = std::exchange(t_saved.watchers, nullptr); each; each = each->next) {
    if (each->observer.on_exit) each->observer.on_exit(call, t_saved.params);
  }
}

constexpr CUdeviceptr kProbeAnswer = 0x0e550b00;
OVERSUB_FAST_THREAD_LOCAL bool t_probing = false;

// Answers one cuMemAlloc, and says so only if the driver did not carry it out as well.
void answer_probe(const CallbackData& data) {
  auto& params = *static_cast<cuMemAlloc_v2_params*>(data.params);
  if (data.site == CallbackData::kEnter) {
    params.bytesize = 0;
  } else if (*data.result != CUDA_SUCCESS || *params.dptr == 0) {
    *params.dptr = kProbeAnswer;
    *data.result = CUDA_SUCCESS;
  }
}

bool calls_can_be_answered() {
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  bool answered = false;
  // On a thread of its own, because CUPTI does not promise callbacks inside a callback.
  std::thread([&] {
    exempt_this_thread();
    OwnCalls own;
    driver().cuCtxSetCurrent(context);
    CUdeviceptr address = 0;
    t_probing = true;
    const CUresult status = driver().cuMemAlloc(&address, 1);
    t_probing = false;
    answered = status == CUDA_SUCCESS && address == kProbeAnswer;
    if (status == CUDA_SUCCESS && !answered) driver().cuMemFree(address);
  }).join();
  return answered;
}

void dispatch(std::uint32_t id, const CallbackData& data) {
  const Handlers::Entry& entry = state().handlers.entries()[id];
  const Watcher* watchers = g_watchers[id].load(std::memory_order_acquire);
  Call& call = Call::current();
  GpuRegistry& gpus = GpuRegistry::instance();
  const KeepAlive alive;
  if (data.site == CallbackData::kEnter) {
    if (++call.depth > 1) return;
    enter_call(id, data.function_name);
    const bool may_act = state().trusted && !g_observing_only;
    call.work.reset(entry.per_thread_default ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY);
    if (entry.decode && (may_act || g_observing_work)) entry.decode(call, data.params);
    if (call.work.kind == Work::Kind::kKernel) call.work.kernel.name = data.symbol_name;
    if (watchers) show_entry(watchers, data);
    if (entry.enter && may_act) {
      call.name = data.function_name;
      call.enter(data.context, entry.per_thread_default);
      if (call.pager || entry.always) entry.enter(call, data.params);
      if (ManagedMemory* memory = gpus.managed()) steer(call, *memory);
    }
    if (watchers) show_ready(watchers);
    call.hand_over();
    return;
  }
  if (call.depth == 0) return;  // It was entered before we subscribed.
  struct Unwind {
    ~Unwind() { --depth; }
    int& depth;
  } unwind{call.depth};
  if (call.depth > 1) return;
  leave_call(id);
  const CUresult of_driver = *data.result;
  call.take_back();
  call.leave(*data.result);
  if (entry.is_work && call.pager) {
    if (*data.result == CUDA_ERROR_ILLEGAL_ADDRESS) explain_fault();
    if (const CUresult poison = failure::poisoned(); poison != CUDA_SUCCESS) *data.result = poison;
  }
  if (watchers) show_exit(data, of_driver);
}

void on_module(std::uint32_t event, const ModuleData& data) noexcept try {
  const Exemption exemption;
  if (data.module) LoadedCode::instance().note_module(ModuleData::Event(event), *data.module);
} catch (const std::bad_alloc&) {
  // Its kernels are then opaque.
}

void on_driver_call(std::uint32_t id, const CallbackData* data) noexcept {
  if (t_probing && id == CUPTI_DRIVER_TRACE_CBID_cuMemAlloc_v2) return answer_probe(*data);
  if (OwnCalls::active()) return;
  const Exemption exemption;
  try {
    dispatch(id, *data);
  } catch (const std::exception& error) {
    failure::poison(std::string(data->function_name) + " failed in oversub: " + error.what() + ".",
                    CUDA_ERROR_UNKNOWN);
  }
}

void on_callback(void*, Cupti::Domain domain, std::uint32_t id, const void* data) {
  if (domain == Cupti::kResources) return on_module(id, *static_cast<const ModuleData*>(data));
  on_driver_call(id, static_cast<const CallbackData*>(data));
}

void note_problem(State& hook, const std::string& problem) {
  hook.problem = problem;
  // Otherwise the first allocation reports it.
  if (g_observing_only) alert(problem + ", so the program's GPU calls cannot be observed");
}

// A program makes a call only if its CUDA is that new, and many run on a driver that is newer.
void weigh_unseen_call(State& hook, const char* name) {
  const int cupti = hook.cupti->cuda_version();
  hook.unseen = "CUPTI " + format_cuda_version(cupti) + " cannot report calls such as " + name +
                ", which the driver of CUDA " + format_cuda_version(driver().version) + " has (" +
                Cupti::how_to_install() + ")";
  if (cupti < 12000 || std::min(loaded_runtime_version(), driver().version) > cupti) {
    note_problem(hook, hook.unseen);
  } else if (cupti / 1000 < driver().version / 1000) {
    alert(hook.unseen + ". Only a program that is built for the older CUDA is paged safely");
  }
}

}  // namespace

void attach(const std::string& cupti_path) {
  State& hook = state();
  static std::once_flag once;
  if (!uses_parameter_info()) std::call_once(once, LoadedCode::observe_calls);
  std::lock_guard lock(hook.mutex);
  if (hook.cupti || !hook.problem.empty()) return;
  try {
    hook.cupti.emplace(cupti_path, on_callback);
  } catch (const UnsuitableCupti& error) {
    // Without a framework's adapter, no allocation would be seen to report it.
    if (!g_observing_only) alert(std::string("GPU memory cannot be paged: ") + error.what());
    return note_problem(hook, error.what());
  } catch (const std::runtime_error& error) {
    return note_problem(hook, error.what());
  }
  if (!uses_parameter_info() && !hook.cupti->watch_modules()) {
    note_problem(hook, "neither this driver nor CUPTI describes kernels' parameters");
  }
  const char* unseen = nullptr;
  bool is_past_last_id = false;
  for (std::uint32_t id = 0; id < kCallIds; ++id) {
    const Handlers::Entry& entry = hook.handlers.entries()[id];
    const bool is_handled = (entry.enter || entry.decode) && !g_observing_only;
    if (!is_handled && !g_watchers[id]) continue;
    if (!is_past_last_id && hook.cupti->watch(id)) continue;
    is_past_last_id = id >= CUPTI_DRIVER_TRACE_CBID_SIZE;
    if (!unseen && is_handled && entry.name && driver_has(entry.name)) unseen = entry.name;
  }
  if (unseen) weigh_unseen_call(hook, unseen);
  // A host array is listed only if it was born after oversub started, so no pin of one is missed.
  Ledger::instance().host_pins_reported = hook.problem.empty() && !g_observing_only;
}

void explain_fault() {
  if (!failure::claim_fault()) return;
  const bool lacks_mapping = pagers().find([](Pager& each) { return !each.gpu().maps_host(); });
  std::lock_guard lock(state().mutex);
  alert(
      "a GPU kernel touched unmapped memory. If the program runs without oversub, it keeps a "
      "pointer where oversub cannot see it: call oversub.keep() on that array, "
      "use --profile static, under which nothing moves, or use managed memory with "
      "`overflow: refuse` (--profile managed)" +
      std::string(lacks_mapping ? ". Or the arrays in a table of pointers do not fit on the GPU "
                                  "together, as they must here (see `oversub doctor`)"
                                : "") +
      (state().unseen.empty() ? "" : ". Or it makes a call that we cannot see: " + state().unseen));
}

void give_up(const std::string& reason) {
  std::lock_guard lock(state().mutex);
  note_problem(state(), reason);
}

void observe_only() { g_observing_only = true; }

bool is_observing_only() { return g_observing_only; }

void observe(std::uint32_t id, const Observer& observer) {
  State& hook = state();
  std::lock_guard lock(hook.mutex);
  g_watchers[id] = new Watcher{observer, g_watchers[id]};
  if (hook.cupti) hook.cupti->watch(id);
}

void observe_work(const Observer& observer) {
  g_observing_work = true;
  for (std::uint32_t id = 0; id < kCallIds; ++id) {
    if (state().handlers.entries()[id].decode) observe(id, observer);
  }
}

std::string problem() {
  State& hook = state();
  std::lock_guard lock(hook.mutex);
  if (hook.problem.empty() && !g_observing_only && !calls_can_be_answered()) {
    hook.problem = "this driver does not let CUPTI answer its calls";
  }
  hook.trusted = hook.problem.empty();
  return hook.problem;
}

}  // namespace oversub::hook
