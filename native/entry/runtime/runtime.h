#pragma once

#include <string>

#include "gpu/pager/options.h"

// Starts the GPU side of oversub.
namespace oversub::runtime {

// As CUDA numbers it (12050 for 12.5), or 0 if no driver is installed. Initialises nothing.
int driver_version();

// Inside cuInit, the caller goes on to call `attach_as_cuda_starts`.
enum class Moment { kAny, kInsideCuInit };

// Pages the program's GPU memory from its next allocation on, or changes the options if it has
// started already. Creates no context, and does not initialise CUDA.
void start(const PagerOptions& options, const std::string& cupti_path, Moment = Moment::kAny);

// Instead of `start`: watches the program's driver calls, and changes none.
void observe(const std::string& cupti_path, Moment = Moment::kAny);

// Whether one of those two has been called, here or before a fork.
bool has_started();
// For when the driver calls us from cuInit.
void attach_as_cuda_starts();

}  // namespace oversub::runtime
