#include "driver/capabilities.h"

#include <atomic>

#include "driver/driver.h"

namespace oversub {
namespace {

constinit std::atomic<bool> g_hides_parameter_info{false}, g_hides_host_mapping{false};

}  // namespace

void hide_capabilities(std::string_view which) {
  g_hides_parameter_info = which == "both" || which == "parameter_info";
  g_hides_host_mapping = which == "both" || which == "host_mapping";
}

bool hides_host_mapping() { return g_hides_host_mapping; }

bool driver_has_parameter_info() {
  static const bool has = driver().installed && driver_has("cuFuncGetParamInfo");
  return has;
}

bool uses_parameter_info() { return driver_has_parameter_info() && !g_hides_parameter_info; }

}  // namespace oversub
