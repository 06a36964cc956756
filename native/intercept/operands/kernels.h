#pragma once

#include <cuda.h>

#include <cstdint>
#include <span>
#include <vector>

namespace oversub {

struct KernelLaunch {
  CUfunction function;  // Or a CUkernel, which launches also take.
  std::uint64_t blocks;
  std::uint64_t threads_per_block;
  unsigned shared_bytes;
  void** arguments;
  void** extra;
  const char* name = nullptr;  // If CUPTI gives it.
};

// What can be told of a launch without knowing what its kernel does.
struct KernelTraits {
  // Its threads do not cooperate, so their number says roughly how much it touches.
  bool plain = false;
  bool single_pass = false;
  std::uint64_t threads = 0;
  std::uint64_t stack_bytes = 0;  // For each thread.
  const void* id = nullptr;       // The handle of the kernel, or of the graph.
  const void* module = nullptr;   // Or library.
  bool foreach = false;           // One of PyTorch's foreach operations.
};

// Appends each argument word that could be a GPU address.
KernelTraits scan_arguments(const KernelLaunch& launch, std::vector<std::uint64_t>& words);

// The buffer that a launch's `extra` holds its arguments in. Empty if there is none.
std::span<const std::byte> packed_arguments(void** extra);

// Function handles are reused once their module is unloaded.
void forget_kernels();

}  // namespace oversub
