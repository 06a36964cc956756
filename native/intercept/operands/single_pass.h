#pragma once

#include <algorithm>
#include <span>
#include <string_view>

namespace oversub {

// Whether this is one of the frameworks' kernels that go through their operands once, in order.
// Those run over the bus about as fast as their data could be paged in. Any other kernel may read a
// byte a thousand times, and be that much slower there, so in doubt the answer is no.
inline bool is_single_pass(std::string_view name, std::span<const std::size_t> argument_sizes) {
  const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
  if (name.starts_with("cupy_")) {
    // A ufunc's name ends in its types. Past this size, an array has strides in several dimensions.
    constexpr std::size_t kVector = 32;
    return (has("__") || name.starts_with("cupy_cub_")) &&
           std::ranges::max(argument_sizes) <= kVector;
  }
  return has("vectorized_elementwise_kernel") || has("6native13reduce_kernel") ||
         has("DeviceReduceKernel") || has("DeviceSegmentedReduceKernel");
}

}  // namespace oversub
