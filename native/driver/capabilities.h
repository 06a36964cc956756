#pragma once

#include <atomic>

#include "driver/driver.h"

// What older drivers lack, and oversub can do without.
namespace oversub {

// The setting `hide`. It is set before CUDA is first used.
struct HiddenCapabilities {
  std::atomic<bool> parameter_info{false};
  std::atomic<bool> host_mapping{false};
};
inline constinit HiddenCapabilities g_hidden;

inline bool driver_has_parameter_info() {
  static const bool has = driver_has("cuFuncGetParamInfo");
  return has;
}

// Otherwise the sizes of kernels' parameters come from their cubins.
inline bool uses_parameter_info() {
  return driver_has_parameter_info() && !g_hidden.parameter_info;
}

}  // namespace oversub
