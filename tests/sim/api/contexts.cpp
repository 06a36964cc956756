#include "api/call.h"
#include "model/capture.h"
#include "model/counters.h"

namespace sim {
namespace {

CUcontext handle_of(Context* context) { return reinterpret_cast<CUcontext>(context); }

Context& given_or_current(CUcontext handle) {
  return context_of(handle ? handle : handle_of(top_context()));
}

void push(Context& context) {
  if (thread_state.depth == thread_state.stack.size()) not_modelled("so deep a context stack");
  thread_state.stack[thread_state.depth++] = &context;
}

void create_context(CUcontext* handle, CUdevice device) {
  require(handle);
  Context& context = new_context(device);
  activate(context);
  push(context);
  *handle = handle_of(&context);
}

void synchronize_context(Context& context) {
  refuse_if_capturing(context);
  ++counters().context_syncs;
  drain(context);
  require_healthy(context);
}

}  // namespace

SIM_CALL(cuDevicePrimaryCtxRetain, kInit, pctx, dev) {
  Context& context = primary_context(dev);
  out(pctx) = handle_of(&context);
  ++context.references;
  activate(context);
}

SIM_CALL(cuDevicePrimaryCtxRelease_v2, kInit, dev) {
  Context& context = primary_context(dev);
  require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT);
  if (--context.references == 0) deactivate(context);
}

SIM_CALL(cuDevicePrimaryCtxReset_v2, kInit, dev) { deactivate(primary_context(dev)); }

SIM_CALL(cuDevicePrimaryCtxGetState, kInit, dev, flags, active) {
  out(active) = primary_context(dev).active;
  out(flags) = 0;
}

SIM_CALL(cuCtxCreate_v2, kInit, pctx, flags, dev) { create_context(pctx, dev); }

SIM_CALL(cuCtxCreate_v4, kInit, pctx, ctxCreateParams, flags, dev) { create_context(pctx, dev); }

SIM_CALL(cuCtxDestroy_v2, kInit, ctx) {
  Context& context = context_of(ctx);
  require(!context.primary && context.active, CUDA_ERROR_INVALID_CONTEXT);
  deactivate(context);
  if (top_context() == &context) --thread_state.depth;
}

SIM_CALL(cuCtxGetCurrent, kInit, pctx) { out(pctx) = handle_of(top_context()); }

SIM_CALL(cuCtxSetCurrent, kInit, ctx) {
  Context* context = ctx ? &context_of(ctx) : nullptr;
  if (thread_state.depth) --thread_state.depth;
  if (context) push(*context);
}

SIM_CALL(cuCtxPushCurrent_v2, kInit, ctx) {
  require(ctx);
  push(context_of(ctx));
}

SIM_CALL(cuCtxPopCurrent_v2, kInit, pctx) {
  require(top_context(), CUDA_ERROR_INVALID_CONTEXT);
  if (pctx) *pctx = handle_of(top_context());
  --thread_state.depth;
}

SIM_CALL(cuCtxGetDevice, kInit, device) { out(device) = given_or_current(nullptr).device; }

SIM_CALL(cuCtxGetDevice_v2, kInit, device, ctx) { out(device) = given_or_current(ctx).device; }

SIM_CALL(cuCtxGetId, kInit, ctx, ctxId) {
  Context& context = given_or_current(ctx);
  require(context.active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  out(ctxId) = context.uid;
}

SIM_CALL(cuCtxSynchronize, kContext) { synchronize_context(current_context()); }

SIM_CALL(cuCtxSynchronize_v2, kInit, ctx) { synchronize_context(given_or_current(ctx)); }

SIM_CALL(cuCtxGetStreamPriorityRange, kContext, leastPriority, greatestPriority) {
  if (leastPriority) *leastPriority = 0;
  if (greatestPriority) *greatestPriority = -5;
}

}  // namespace sim
