#pragma once

namespace oversub {

// Whether NCCL, NVSHMEM, MPI, UCX or libfabric is on this thread's stack. They hand their buffers
// to other processes and to network cards, which paged memory does not allow.
bool called_from_communication_library();

// Whether one that asks about each buffer before it sends it is loaded: all but NCCL and NVSHMEM,
// which PyTorch always loads. Far cheaper than looking at the stack.
bool has_library_that_asks_about_buffers();

}  // namespace oversub
