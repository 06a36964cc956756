#pragma once

#include <string_view>

namespace oversub::runtime {

// Calls `start` or `observe`, with settings in the form that a compiled child inherits.
void start_with(std::string_view query);

}  // namespace oversub::runtime
