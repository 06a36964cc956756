#include "model/callbacks.h"

#include <array>
#include <atomic>
#include <list>
#include <utility>

#include "model/context.h"
#include "model/module.h"
#include "model/options.h"

namespace sim {

struct Subscriber {
  Callback callback;
  void* user;
  std::array<std::atomic<bool>, oversub::kCallIds> enabled;
  std::array<std::atomic<bool>, kModuleUnloading + 1> wants_modules;
};

namespace {

std::atomic<Subscriber*> active_subscriber;
std::atomic<uint32_t> last_correlation_id;

struct QueuedEvent {
  ModuleEvent event;
  uint32_t id;
  std::string cubin;
};
// A pointer, since the driver may be called after a thread's destructors have run.
thread_local QueuedEvent* queued_event;

// CUPTI's own number: 26 came with CUDA 12.8, and 130001 with 13.0. 0 is one that suits the driver.
uint32_t chosen_version() {
  static const uint32_t version = number_from_environment("SIM_CUPTI_VERSION", 0);
  return version;
}

uint32_t known_ids() {
  if (chosen_version() == 0) return oversub::kCallIds;
  return chosen_version() < 130000 ? CUPTI_DRIVER_TRACE_CBID_cuCtxGetDevice_v2
                                   : CUPTI_DRIVER_TRACE_CBID_SIZE;
}

}  // namespace

void queue_module_event(ModuleEvent event, const Module& module) {
  const Subscriber* subscriber = active_subscriber;
  if (!subscriber || !subscriber->wants_modules[event]) return;
  queued_event = new QueuedEvent{event, module.id, make_cubin(module)};
}

void deliver_module_events() {
  const std::unique_ptr<QueuedEvent> queued(std::exchange(queued_event, nullptr));
  const Subscriber* subscriber = active_subscriber;
  if (!queued || !subscriber) return;
  const ModuleData module{queued->id, queued->cubin.size(), queued->cubin.data()};
  const ResourceData data{reinterpret_cast<CUcontext>(top_context()), nullptr, &module};
  subscriber->callback(subscriber->user, kResourceDomain, queued->event, &data);
}

CallbackScope::CallbackScope(const char* name, uint32_t id, void* params, CUfunction launched)
    : id_(id) {
  const Subscriber* subscriber = active_subscriber;
  if (!subscriber || !subscriber->enabled[id]) return;
  subscriber_ = subscriber;
  data_ = {.function_name = name,
           .params = params,
           .return_value = &status_,
           .correlation_data = &correlation_,
           .correlation_id = last_correlation_id.fetch_add(1, std::memory_order_relaxed) + 1};
  if (launched && !in_forked_child) {
    Locked locked;
    if (auto function = find_object<Function>(launched)) data_.symbol_name = function->name.c_str();
  }
  deliver(Site::kEnter);
}

CUresult CallbackScope::finish(CUresult status) {
  if (!subscriber_ || subscriber_ != active_subscriber) return status;
  status_ = status;
  deliver(Site::kExit);
  return options().ignore_callback_changes ? status : status_;
}

void CallbackScope::deliver(Site site) {
  Context* context = top_context();
  data_.site = site;
  data_.context = reinterpret_cast<CUcontext>(context);
  data_.context_uid = context ? context->uid.load(std::memory_order_relaxed) : 0;
  subscriber_->callback(subscriber_->user, kDriverDomain, id_, &data_);
}

SIM_EXPORT CUptiResult simSubscribe(void** handle, Callback callback, void* user) {
  Locked locked;
  if (active_subscriber || options().cupti_taken) {
    return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  }
  // Kept for good: another thread may still be inside an old subscriber's callback.
  Subscriber& subscriber = immortal<std::list<Subscriber>>().emplace_back();
  subscriber.callback = callback;
  subscriber.user = user;
  *handle = active_subscriber = &subscriber;
  return CUPTI_SUCCESS;
}

SIM_EXPORT uint32_t simCuptiVersion() {
  if (chosen_version() != 0) return chosen_version();
  if (options().driver_version < 12000) return 17;
  return options().driver_version < 13000 ? 26 : 130001;
}

SIM_EXPORT CUptiResult simUnsubscribe(void* handle) {
  auto* expected = static_cast<Subscriber*>(handle);
  bool removed = expected && active_subscriber.compare_exchange_strong(expected, nullptr);
  return removed ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

SIM_EXPORT CUptiResult simEnableCallback(void* handle, int domain, uint32_t id, bool enable) {
  Subscriber* subscriber = active_subscriber;
  if (!subscriber || handle != subscriber || id == 0 || id >= known_ids()) {
    return CUPTI_ERROR_INVALID_PARAMETER;
  }
  const bool is_of_modules =
      domain == kResourceDomain && (id == kModuleLoaded || id == kModuleUnloading);
  if (domain != kDriverDomain && !is_of_modules) return CUPTI_ERROR_NOT_SUPPORTED;
  (is_of_modules ? subscriber->wants_modules[id] : subscriber->enabled[id]) = enable;
  return CUPTI_SUCCESS;
}

}  // namespace sim
