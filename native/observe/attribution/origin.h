#pragma once

#include <string_view>

#include "observe/attribution/sites.h"

namespace oversub::insight {

inline constexpr std::string_view kCupyName = "CuPy";
inline constexpr std::string_view kTorchName = "PyTorch";
inline constexpr std::string_view kTheProgram = "the program";

// Who is calling the driver.
struct Origin {
  std::string_view library;  // "cuBLAS", or a file's name. The text lasts, and ends in a zero.
  const Site* site;          // Never null: Python's line, or else the native function.
  bool is_torch_allocator;
};

// Of the calling thread. It unwinds the stack, which takes some microseconds.
Origin find_origin();

}  // namespace oversub::insight
