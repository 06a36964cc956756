#include "driver/nvml.h"

#include <dlfcn.h>

#include <cstdio>
#include <string>
#include <vector>

#include "driver/driver.h"

namespace oversub {
namespace {

// As in nvml.h, which comes only with the CUDA toolkit.
struct NvmlMemory {
  unsigned version = sizeof(NvmlMemory) | 2 << 24;
  unsigned long long total, reserved, free, used;
};
struct NvmlProcess {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance, compute_instance;
};
constexpr unsigned long long kNotAvailable = ~0ULL;
constexpr unsigned kMostProcesses = 1024;

struct Nvml {
  using ListProcesses = int (*)(void* gpu, unsigned* count, NvmlProcess* processes);

  Nvml() {
    void* library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
    const auto find = [&]<class Function>(Function& function, const char* symbol) {
      return (function = reinterpret_cast<Function>(dlsym(library, symbol))) != nullptr;
    };
    int (*initialise)();
    works = library && find(initialise, "nvmlInit_v2") &&
            find(find_gpu, "nvmlDeviceGetHandleByUUID") &&
            find(read_memory, "nvmlDeviceGetMemoryInfo_v2") &&
            find(list_compute, "nvmlDeviceGetComputeRunningProcesses_v3") &&
            find(list_graphics, "nvmlDeviceGetGraphicsRunningProcesses_v3") && initialise() == 0;
  }

  bool works;
  int (*find_gpu)(const char* uuid, void** gpu);
  int (*read_memory)(void* gpu, NvmlMemory* memory);
  ListProcesses list_compute;
  ListProcesses list_graphics;
};

// CUDA and NVML number the GPUs differently.
std::string nvml_uuid_of(CUdevice device) {
  const std::string uuid = uuid_of(device);
  std::string text;
  for (std::size_t index = 0; index < uuid.size(); ++index) {
    const bool starts_group = index == 0 || (index >= 4 && index <= 10 && index % 2 == 0);
    char digits[4];
    std::snprintf(digits, sizeof digits, starts_group ? "-%02x" : "%02x",
                  static_cast<unsigned char>(uuid[index]));
    text += digits;
  }
  return text;
}

}  // namespace

std::optional<NvmlReading> read_nvml(CUdevice device) {
  static const Nvml nvml;
  if (!nvml.works) return std::nullopt;
  const std::string uuid = nvml_uuid_of(device);
  void* gpu;
  NvmlMemory memory{};
  if ((nvml.find_gpu(("GPU" + uuid).c_str(), &gpu) != 0 &&
       nvml.find_gpu(("MIG" + uuid).c_str(), &gpu) != 0) ||
      nvml.read_memory(gpu, &memory) != 0) {
    return std::nullopt;
  }
  NvmlReading reading{memory.used, memory.total, {}};
  std::vector<NvmlProcess> processes(kMostProcesses);
  for (const Nvml::ListProcesses list : {nvml.list_compute, nvml.list_graphics}) {
    unsigned count = kMostProcesses;
    if (list(gpu, &count, processes.data()) != 0) continue;
    for (unsigned index = 0; index < count; ++index) {
      const NvmlProcess& each = processes[index];
      if (each.used != kNotAvailable) reading.processes[each.pid] = each.used;
    }
  }
  return reading;
}

}  // namespace oversub
