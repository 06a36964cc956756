#pragma once

namespace oversub {

// Whether NCCL, UCX, MPI or NVSHMEM is on this thread's stack. They hand their buffers to other
// processes and to network cards, which paged memory does not allow.
bool called_from_communication_library();

}  // namespace oversub
