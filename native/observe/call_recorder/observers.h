#pragma once

#include <string_view>

#include "driver/call_params.h"
#include "intercept/hook.h"

// What the recorder's files share.
namespace oversub::tune {

void observe_launches();
void observe_copies_and_waits();

// With the default stream spelled out.
inline CUstream stream_of(const hook::ObservedCall& call, CUstream handle) {
  if (handle) return handle;
  const std::string_view name = call.name;
  const bool per_thread = name.ends_with("_ptsz") || name.ends_with("_ptds");
  return per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

bool is_anything_captured();
// Captured work does not run until its graph does.
bool is_captured(CUstream stream);
// The context must be current.
int device_of(CUcontext context);

}  // namespace oversub::tune
