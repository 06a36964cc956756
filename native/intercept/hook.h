#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

// The hook: CUPTI's callbacks on every driver call of every library in the process.
namespace oversub::hook {

// Subscribes, if it has not tried already. A failure is kept for `problem`.
void attach(const std::string& cupti_path);
void give_up(const std::string& reason);

// Why the hook cannot be used, or "". Answering a call is undocumented, so this tries it on the
// driver at hand. Needs a current context.
std::string problem();

// After an illegal address: says once that a hidden pointer may be the cause, if one may.
void explain_fault();

// Must come before `attach`. Only observers then run: no call is answered or changed.
void observe_only();
bool is_observing_only();

struct ObservedCall {
  const char* name;
  CUcontext context;
  CUresult result;                // As the program gets it. Success on entry.
  bool is_drivers_result = true;  // Otherwise the hook answered the call.
};

// Watches one of the program's driver calls, on the calling thread, and must not throw. Both
// functions see the program's own arguments, whatever the hook makes of them, and either may be
// null. They may call the driver under an OwnCalls. oversub's own calls are not shown.
struct Observer {
  using Function = void (*)(const ObservedCall& call, const void* params);
  Function on_entry;
  Function on_exit;
  std::size_t params_size;
  // Once the hook has got the operands into place, just before the driver runs the call.
  void (*on_ready)() = nullptr;
};

inline constexpr std::size_t kLargestObservedParams = 128;

// For good, before or after `attach`. `id` is CUPTI's.
void observe(std::uint32_t id, const Observer& observer);
// The same for every launch, copy and memset, which it finds in `Call::current().work`. It is shown
// a few calls with no work too.
void observe_work(const Observer& observer);

// The same for lambdas without captures, of an ObservedCall and the parameter struct, or nullptr.
template <class Params, class OnEntry, class OnExit>
void observe(std::uint32_t id, OnEntry, OnExit) {
  static_assert(sizeof(Params) <= kLargestObservedParams);
  const auto erased = []<class Typed>(Typed) -> Observer::Function {
    if constexpr (std::is_null_pointer_v<Typed>) {
      return nullptr;
    } else {
      return [](const ObservedCall& call, const void* params) {
        Typed{}(call, *static_cast<const Params*>(params));
      };
    }
  };
  observe(id, {erased(OnEntry{}), erased(OnExit{}), sizeof(Params)});
}

// These need driver/call_params.h. The second adds the form whose default stream is per thread.
#define OVERSUB_OBSERVE(name, on_entry, on_exit) \
  ::oversub::hook::observe<name##_params>(CUPTI_DRIVER_TRACE_CBID_##name, on_entry, on_exit)
#define OVERSUB_OBSERVE_BOTH(name, suffix, on_entry, on_exit)                                 \
  ::oversub::hook::observe<name##_params>(CUPTI_DRIVER_TRACE_CBID_##name, on_entry, on_exit); \
  ::oversub::hook::observe<name##_params>(CUPTI_DRIVER_TRACE_CBID_##name##suffix, on_entry, on_exit)

}  // namespace oversub::hook
