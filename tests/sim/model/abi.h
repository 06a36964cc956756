// The types of the driver and of CUPTI's callbacks.
#pragma once

#include <cupti_result.h>

#include <cstdint>

#include "driver/newer_calls.h"

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace sim {

// cupti_callbacks.h needs headers that only the toolkit has, so its layouts are repeated here.
enum class Site : int { kEnter = 0, kExit = 1 };
constexpr int kDriverDomain = 1, kResourceDomain = 3;
enum ModuleEvent : uint32_t { kModuleLoaded = 6, kModuleUnloading = 7 };

struct CallbackData {
  Site site;
  const char* function_name;
  const void* params;
  void* return_value;
  const char* symbol_name;
  CUcontext context;
  uint32_t context_uid;
  uint64_t* correlation_data;
  uint32_t correlation_id;
};

struct ModuleData {
  uint32_t id;
  size_t size;
  const char* cubin;
};

struct ResourceData {
  CUcontext context;
  CUstream stream;
  const ModuleData* module;
};

using Callback = void (*)(void* user, int domain, uint32_t id, const void* data);

}  // namespace sim

// How libcupti reaches into libcuda.
SIM_EXPORT CUptiResult simSubscribe(void** subscriber, sim::Callback callback, void* user);
SIM_EXPORT uint32_t simCuptiVersion();
SIM_EXPORT CUptiResult simUnsubscribe(void* subscriber);
SIM_EXPORT CUptiResult simEnableCallback(void* subscriber, int domain, uint32_t id, bool enable);
