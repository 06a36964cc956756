// Loops over arrays of 32-bit words, a block at a time.
#pragma once

#include <algorithm>
#include <optional>

#include "model/kernel.h"

namespace sim {

// Calls visit(word, index) for each word, after reading it from `from` and before
// writing it to `to`. Either may be absent.
inline void for_each_word(Access& memory, std::optional<CUdeviceptr> to,
                          std::optional<CUdeviceptr> from, uint64_t count, auto visit) {
  Access::require_aligned(to.value_or(0) | from.value_or(0), sizeof(uint32_t));
  std::vector<uint32_t> block(std::min<uint64_t>(count, 32 << 10));
  for (uint64_t first = 0; first < count; first += block.size()) {
    size_t words = std::min<uint64_t>(block.size(), count - first);
    size_t offset = first * sizeof(uint32_t), bytes = words * sizeof(uint32_t);
    if (from) memory.read(*from + offset, block.data(), bytes);
    for (size_t i = 0; i < words; ++i) visit(block[i], first + i);
    if (to) memory.write(*to + offset, block.data(), bytes);
  }
}

inline void add_words(Access& memory, CUdeviceptr to, CUdeviceptr from, uint64_t count,
                      uint32_t value) {
  for_each_word(memory, to, from, count, [=](uint32_t& word, uint64_t) { word += value; });
}

inline uint64_t sum_words(Access& memory, CUdeviceptr from, uint64_t count) {
  uint64_t total = 0;
  for_each_word(memory, {}, from, count, [&](uint32_t word, uint64_t) { total += word; });
  return total;
}

}  // namespace sim
