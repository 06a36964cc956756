#include "api/call.h"

#include "model/counters.h"
#include "model/failures.h"

namespace sim {

CUresult run_body(const CallInfo& call, void (*body)(const void*), const void* params) {
  if (in_forked_child) return CUDA_ERROR_NOT_INITIALIZED;
  if (thread_state.in_stream_work) return CUDA_ERROR_NOT_PERMITTED;
  thread_state.null_is_per_thread = call.null_is_per_thread;
  Locked locked;
  ++counters().calls[call.name];
  try {
    if (call.needs >= kInit) require(initialized, CUDA_ERROR_NOT_INITIALIZED);
    if (call.needs >= kContext) current_context();
    fail_if_planned(call.name);
    body(params);
    return CUDA_SUCCESS;
  } catch (const Error& error) {
    return error.status;
  }
}

}  // namespace sim
