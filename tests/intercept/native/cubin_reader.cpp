#include <algorithm>

#include "intercept/operands/cubin.cpp"

// The number of the kernel's parameters, or -1.
extern "C" int read_sizes(const std::byte* cubin, std::size_t size, const char* name,
                          std::size_t* sizes) {
  const oversub::KernelsByName kernels = oversub::read_cubin({cubin, size});
  if (!kernels.contains(name)) return -1;
  return std::ranges::copy(kernels.at(name), sizes).out - sizes;
}
