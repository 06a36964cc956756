#pragma once

#include <string>

#include "pager/options.h"
#include "pager/table.h"

// Starts the GPU side of oversub, and serves the frameworks' adapters.
namespace oversub::runtime {

// As CUDA numbers it (12050 for 12.5), or 0 if no driver is installed. Initialises nothing.
int driver_version();

// Pages the program's GPU memory from its next allocation on, or changes the options if it has
// started already. Creates no context, and does not initialise CUDA.
void start(const PagerOptions& options, const std::string& cupti_path);

// Whether the hook is out of action, so that adapters must allocate through the two calls below.
// Needs a current context.
bool needs_adapters();
// 0 if no tier can hold it; Session::take_refusal then says why.
CUdeviceptr allocate_unhooked(Bytes size);
// False if it is not ours.
bool free_unhooked(CUdeviceptr address);

// See Pager's calls of the same names.
std::uint64_t block_reused(Extent block);
void block_freed(Extent block, std::optional<std::uint64_t> ticket = std::nullopt);

}  // namespace oversub::runtime
