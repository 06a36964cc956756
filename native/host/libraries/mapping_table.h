#pragma once

#include <cstdint>

#include "base/bytes.h"
#include "base/function_ref.h"

// What the program maps by itself, past malloc: the memory of private allocators, and shared
// copies. Thread-safe, and allocates nothing.
namespace oversub::host {

void interpose_mapping_calls();

// For each large anonymous mapping: the code that asked for it, and its part that is in RAM.
void for_each_private_mapping(FunctionRef<void(std::uintptr_t caller, Bytes resident)> visit);

bool maps_shared_copies();
// Takes their pages out of this process, which finds them again when it next touches them.
void release_shared_copies();

}  // namespace oversub::host
