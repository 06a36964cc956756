#pragma once

#include <string>

#include "pager/options.h"

// Starts the GPU side of oversub.
namespace oversub::runtime {

// As CUDA numbers it (12050 for 12.5), or 0 if no driver is installed. Initialises nothing.
int driver_version();

// Pages the program's GPU memory from its next allocation on, or changes the options if it has
// started already. Creates no context, and does not initialise CUDA.
void start(const PagerOptions& options, const std::string& cupti_path);

}  // namespace oversub::runtime
