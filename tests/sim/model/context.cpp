#include "model/context.h"

#include <list>

#include "model/handles.h"
#include "model/memory.h"
#include "model/options.h"
#include "model/physical.h"
#include "model/stream.h"

namespace sim {
namespace {

std::list<Context>& all_contexts() { return immortal<std::list<Context>>(); }

}  // namespace

uint64_t this_thread_id() {
  static uint64_t last_id;
  if (!thread_state.id) thread_state.id = ++last_id;
  return thread_state.id;
}

void require_device(CUdevice device) {
  require(device >= 0 && device < options().device_count, CUDA_ERROR_INVALID_DEVICE);
}

Context* top_context() {
  return thread_state.depth ? thread_state.stack[thread_state.depth - 1] : nullptr;
}

void require_healthy(const Context& context) {
  require(context.active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  require(context.fault == CUDA_SUCCESS, context.fault);
}

Context& current_context() {
  require(top_context(), CUDA_ERROR_INVALID_CONTEXT);
  require_healthy(*top_context());
  return *top_context();
}

Context& context_of(CUcontext handle) {
  for (Context& context : all_contexts()) {
    if (reinterpret_cast<CUcontext>(&context) == handle) return context;
  }
  throw Error{CUDA_ERROR_INVALID_CONTEXT};
}

Context& new_context(CUdevice device) {
  require_device(device);
  Context& context = all_contexts().emplace_back();
  context.device = device;
  return context;
}

Context& primary_context(CUdevice device) {
  for (Context& context : all_contexts()) {
    if (context.primary && context.device == device) return context;
  }
  Context& context = new_context(device);
  context.primary = true;
  return context;
}

void activate(Context& context) {
  static uint32_t last_uid;
  if (context.active) return;
  require(options().context_memory <= free_bytes(context.device), CUDA_ERROR_OUT_OF_MEMORY);
  charge_physical(context.device, options().context_memory);
  context.active = true;
  context.uid = ++last_uid;
  context.fault = CUDA_SUCCESS;
  context.legacy_stream = std::make_shared<Stream>(context, CU_STREAM_DEFAULT);
}

void deactivate(Context& context) {
  if (!context.active) return;
  context.active = false;
  charge_physical(context.device, -int64_t(options().context_memory));
  drain(context);
  context.legacy_stream.reset();
  context.thread_streams.clear();
  context.peers.clear();
  std::erase_if(immortal<Handles>(), [&](auto& entry) { return entry.second->owner == &context; });
  address_space().remove_owned_by(context);
}

}  // namespace sim
