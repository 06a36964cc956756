#pragma once

#include <cstdint>

#include "base/function_ref.h"

// Turns kernels in PyTorch's dispatcher off and on while other threads dispatch.
//
// Unregistering would free a kernel that a thread may be about to call. So it stays, and only its
// operator's fallthrough bit changes. A dispatch reads that once, and is right with either value.
namespace oversub::torch_kernels {

enum class Group { kRereading, kOthers };

// `register_kernel` must register one kernel, for the dispatch key `key`. It is on at first, and
// for good if this build of PyTorch does not let us find its bit.
void add(Group group, std::uint16_t key, FunctionRef<void()> register_kernel);

void set_enabled(Group group, bool enabled);

}  // namespace oversub::torch_kernels
