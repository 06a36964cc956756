#pragma once

#include <fcntl.h>

#include <cstddef>

// Only chunks are moved in such sizes, and the simulated driver's memory, whose files have seals.
inline bool is_of_a_chunk(int file, std::size_t size) {
  return size >= 128 << 10 && fcntl(file, F_GET_SEALS) < 0;
}
