#pragma once

#include <cuda.h>

#include <map>
#include <optional>

#include "base/bytes.h"

namespace oversub {

// What nvidia-smi shows of one GPU.
struct NvmlReading {
  Bytes used;
  Bytes total;
  // By process id, which in a container may be the host's. Some are missing there, or all.
  std::map<unsigned, Bytes> processes;
};

// Nothing if NVML is not installed, or does not know the GPU. Loads it on first use, and creates no
// context. Thread-safe.
std::optional<NvmlReading> read_nvml(CUdevice device);

}  // namespace oversub
