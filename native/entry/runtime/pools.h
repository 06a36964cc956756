#pragma once

#include <optional>

#include "gpu/pager/table.h"

// What the adapters of the frameworks' pools call.
namespace oversub::runtime {

// Whether the hook is out of action, so that adapters must allocate through the two calls below.
// Needs a current context.
bool needs_adapters();
// 0 if no tier can hold it; failure::take_refusal then says why.
CUdeviceptr allocate_unhooked(Bytes size);
// False if it is not ours.
bool free_unhooked(CUdeviceptr address);

// See Pager's calls of the same names.
void count_blocks(Extent segment);
std::uint64_t block_reused(Extent block);
void block_freed(Extent block, std::optional<std::uint64_t> ticket = std::nullopt);

}  // namespace oversub::runtime
