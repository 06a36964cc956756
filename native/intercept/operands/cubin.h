#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace oversub {

using ParameterSizes = std::vector<std::size_t>;
using KernelsByName = std::unordered_map<std::string, ParameterSizes>;

// What the compiler has recorded of each kernel. One that cannot be read is left out.
KernelsByName read_cubin(std::span<const std::byte> cubin);

}  // namespace oversub
