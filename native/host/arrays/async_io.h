#pragma once

#include <cstdint>

#include "host/arrays/mappings.h"

// Reads that the kernel carries out while the program's threads are held. It may have taken hold of
// the pages already, and would then fill those, whatever is mapped in their place.
namespace oversub::host {

void note_aio_context(std::uint64_t context);
void forget_aio_context(std::uint64_t context);
// Call with the count before io_submit, and with minus what it did not accept afterwards.
void note_aio_requests(std::uint64_t context, long count);

// Or buffers registered with io_uring, which it holds until they are given up. True also if that
// cannot be told. It does not allocate.
bool may_have_io_in_flight(const Mappings&);

}  // namespace oversub::host
