// Defines exported driver functions.
//
//   SIM_CALL(cuMemFree_v2, kContext, dptr) { ...body, which throws to fail... }
//
// The parameters are named as in CUPTI's struct for the call, which also gives their types. The
// body runs under the driver's lock, between the two callbacks.
#pragma once

#include "model/callbacks.h"
#include "model/context.h"
#include "model/error.h"
#include "model/options.h"

namespace sim {

// What must exist before the body runs; each implies the one before.
enum Needs { kNothing, kInit, kContext };

struct CallInfo {
  const char* name;
  uint32_t id;
  Needs needs;
  bool null_is_per_thread;
};

CUresult run_body(const CallInfo& call, void (*body)(const void*), const void* params);

template <class Params>
CUresult dispatch(const CallInfo& call, Params params, void (*body)(const void*)) {
  const Params original = params;
  CUfunction launched = nullptr;
  if constexpr (requires { params.f; }) launched = params.f;
  CallbackScope callbacks(call.name, call.id, &params, launched);
  const CUresult status =
      run_body(call, body, options().ignore_callback_changes ? &original : &params);
  deliver_module_events();
  return callbacks.finish(status);
}

}  // namespace sim

// CUPTI has no struct for a call without parameters.
struct cuCtxSynchronize_params {};

// SIM_EACH(f, x, a, b) is `f(x, a), f(x, b)`, for up to 16 items.
#define SIM_PARENS ()
#define SIM_RESCAN(...) SIM_RESCAN4(SIM_RESCAN4(SIM_RESCAN4(SIM_RESCAN4(__VA_ARGS__))))
#define SIM_RESCAN4(...) SIM_RESCAN1(SIM_RESCAN1(SIM_RESCAN1(SIM_RESCAN1(__VA_ARGS__))))
#define SIM_RESCAN1(...) __VA_ARGS__
#define SIM_EACH(f, x, ...) __VA_OPT__(SIM_RESCAN(SIM_EACH_STEP(f, x, __VA_ARGS__)))
#define SIM_EACH_STEP(f, x, first, ...) \
  f(x, first) __VA_OPT__(, SIM_EACH_AGAIN SIM_PARENS(f, x, __VA_ARGS__))
#define SIM_EACH_AGAIN() SIM_EACH_STEP

#define SIM_PARAMETER(Params, field) [[maybe_unused]] decltype(Params::field) field
#define SIM_FIELD(Params, field) static_cast<const Params*>(params)->field
#define SIM_DESIGNATE(Params, field) .field = field

#define SIM_BODY(name, ...) \
  static void name##_body(SIM_EACH(SIM_PARAMETER, name##_params, __VA_ARGS__))

#define SIM_ENTRY(name, ...) SIM_EXPORT SIM_FUNCTION(name, name, __VA_ARGS__)

#define SIM_FUNCTION(symbol, name, body, needs, per_thread, ...)                        \
  CUresult symbol(SIM_EACH(SIM_PARAMETER, name##_params, __VA_ARGS__)) {                \
    return dispatch({#name, CUPTI_DRIVER_TRACE_CBID_##name, needs, per_thread},         \
                    name##_params{SIM_EACH(SIM_DESIGNATE, name##_params, __VA_ARGS__)}, \
                    []([[maybe_unused]] const void* params) {                           \
                      body(SIM_EACH(SIM_FIELD, name##_params, __VA_ARGS__));            \
                    });                                                                 \
  }

#define SIM_CALL(name, needs, ...)                        \
  SIM_BODY(name, __VA_ARGS__);                            \
  SIM_ENTRY(name, name##_body, needs, false, __VA_ARGS__) \
  SIM_BODY(name, __VA_ARGS__)

// A driver that is older than `version` has no such symbol.
#define SIM_CALL_SINCE(version, name, needs, ...)                                   \
  SIM_BODY(name, __VA_ARGS__);                                                      \
  static SIM_FUNCTION(name##_entry, name, name##_body, needs, false,                \
                      __VA_ARGS__) extern "C" decltype(&name##_entry)               \
  name##_resolver() {                                                               \
    return options().driver_version >= version ? name##_entry : nullptr;            \
  }                                                                                 \
  SIM_EXPORT decltype(name##_entry) name __attribute__((ifunc(#name "_resolver"))); \
  SIM_BODY(name, __VA_ARGS__)

// Also exports the form with `suffix` (_ptsz or _ptds), whose null stream is the per-thread one.
#define SIM_STREAM_CALL(name, suffix, ...)                          \
  SIM_BODY(name, __VA_ARGS__);                                      \
  SIM_ENTRY(name, name##_body, kContext, false, __VA_ARGS__)        \
  SIM_ENTRY(name##suffix, name##_body, kContext, true, __VA_ARGS__) \
  SIM_BODY(name, __VA_ARGS__)
