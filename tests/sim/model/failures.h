// Failures on demand.
#pragma once

#include <string>

#include "model/abi.h"

namespace sim {

// From its nth call from now on (1 is the next), `function` gives `status`, `times` times.
// Replaces any earlier plan for that function.
void plan_failure(const std::string& function, uint64_t nth, CUresult status, uint64_t times);

// Counts a call, and throws if it is to fail.
void fail_if_planned(const char* function);

}  // namespace sim
