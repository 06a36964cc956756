#pragma once

#include <string>

#include "base/bytes.h"
#include "base/message.h"

// Who holds memory, for out-of-memory errors. Thread-safe.
namespace oversub::attribution {

// For malloc and free, so none throws. An address that is not known is ignored.
void host_array_made(const void* start, Bytes size) noexcept;
void host_array_gone(const void* start) noexcept;
void small_blocks_sampled(const void* start, Bytes size, std::uint32_t blocks) noexcept;

// Lines that list the largest holders, each after a newline, or "". This one needs no heap.
Message describe_host_holders();
// The same for the GPUs, or for one, and what lies unused in the pools.
std::string describe_gpu_holders(int device = -1);

// "the 763 MiB array from train.py:5", for the one at or just after this address. Needs no heap.
Message describe_host_array(const void* address);

}  // namespace oversub::attribution
