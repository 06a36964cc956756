// Lets Python call the decoder of PyTorch's foreach arguments.
#include <algorithm>

#include "intercept/operands/multi_tensor.h"

// The number of words found, or -1 if the hook would fall back on a plain scan.
extern "C" int decode(const char* kernel, const void* argument, std::size_t size,
                      std::uint64_t blocks, std::uint64_t* output) {
  const auto layout = oversub::MultiTensorLayout::recognise(kernel, size);
  std::vector<std::uint64_t> words;
  if (!layout || !layout->read(argument, blocks, words)) return -1;
  std::ranges::copy(words, output);
  return words.size();
}
