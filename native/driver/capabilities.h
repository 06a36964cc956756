#pragma once

#include <string_view>

// What older drivers lack, and oversub can do without. Thread-safe.
namespace oversub {

// Takes the value of the setting `hide`, before CUDA is first used.
void hide_capabilities(std::string_view which);
bool hides_host_mapping();

bool driver_has_parameter_info();
// Otherwise the sizes of kernels' parameters come from their cubins.
bool uses_parameter_info();

}  // namespace oversub
