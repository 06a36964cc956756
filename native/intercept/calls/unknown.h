#pragma once

#include <cuda.h>

#include <cstddef>
#include <vector>

namespace oversub {

// The paged addresses in arguments whose layout we do not know, and in what those point to. Some
// may be stale.
std::vector<CUdeviceptr> paged_addresses_in(const void* arguments, std::size_t size);

}  // namespace oversub
