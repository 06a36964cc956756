#pragma once

#include <cstddef>

#include "host/watchdog/plan.h"

// The rung at which small allocations fail, so that the program sees a MemoryError.
namespace oversub::host {

// The watchdog's side.
void set_refusing(bool refusing);
Bytes granted_after_refusal(const State&);

// The program may grow by this much before it is refused again.
void grant(Bytes room);

bool is_refusing();

// Asked for each small malloc while refusing. Says no once, to a thread that keeps asking, and then
// grants the program room to handle the error.
bool admit_small(std::size_t size, const void* caller);

// Returns the allocator's free memory to the kernel, unless that has been costing too much.
void trim_heap();

}  // namespace oversub::host
