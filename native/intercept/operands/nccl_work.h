#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "intercept/operands/kernels.h"

// NCCL tells a kernel of the program's buffers in a list of work. That is in the arguments if it
// fits, and is otherwise in a queue in pinned memory, with no copy for the hook to see. Before NCCL
// 2.22 it is always in the queue.
namespace oversub {

enum class NcclLayout : std::uint8_t { kNone, kBatches, kChains };

NcclLayout nccl_layout_of(std::string_view name, std::span<const std::size_t> argument_sizes);

// Appends each word of this launch's part of the queue that is one of our addresses.
void scan_nccl_queue(NcclLayout layout, const KernelLaunch& launch,
                     std::vector<std::uint64_t>& words);

}  // namespace oversub
