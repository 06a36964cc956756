#include "model/callbacks.h"

#include <array>
#include <atomic>
#include <list>

#include "model/context.h"
#include "model/module.h"
#include "model/options.h"

namespace sim {

struct Subscriber {
  Callback callback;
  void* user;
  std::array<std::atomic<bool>, CUPTI_DRIVER_TRACE_CBID_SIZE> enabled;
};

namespace {

std::atomic<Subscriber*> active_subscriber;
std::atomic<uint32_t> last_correlation_id;

}  // namespace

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

SIM_EXPORT CUptiResult simUnsubscribe(void* handle) {
  auto* expected = static_cast<Subscriber*>(handle);
  bool removed = expected && active_subscriber.compare_exchange_strong(expected, nullptr);
  return removed ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

SIM_EXPORT CUptiResult simEnableCallback(void* handle, uint32_t id, bool enable) {
  Subscriber* subscriber = active_subscriber;
  if (!subscriber || handle != subscriber || id == 0 || id >= subscriber->enabled.size()) {
    return CUPTI_ERROR_INVALID_PARAMETER;
  }
  subscriber->enabled[id] = enable;
  return CUPTI_SUCCESS;
}

}  // namespace sim
