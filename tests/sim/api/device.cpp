// Initialisation and devices.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/resource.h>

#include <cstdlib>

#include "api/call.h"
#include "model/lock.h"

namespace sim {
namespace {

void inject() {
  const char* path = std::getenv("CUDA_INJECTION64_PATH");
  void* library = path ? dlopen(path, RTLD_NOW) : nullptr;
  void* entry = library ? dlsym(library, "InitializeInjection") : nullptr;
  if (entry) reinterpret_cast<int (*)()>(entry)();
}

// Each piece of physical memory is an open file.
void raise_file_limit() {
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

int device_attribute(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return options().vmm;
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      require(options().driver_version >= 12090);
      return options().vmm && options().host_numa;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return options().exports;
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
      return options().managed;
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
      return options().managed && options().concurrent_managed;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
      return options().nearest_node;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 4;
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
      return 2;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return 1'000'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 64;
    default:
      not_modelled("device attribute " + std::to_string(attribute));
  }
}

}  // namespace

SIM_CALL(cuInit, kNothing, Flags) {
  static std::once_flag once;
  static thread_local bool injecting;
  require(Flags == 0);
  require(!injecting, CUDA_ERROR_NOT_INITIALIZED);
  require(options().device_count > 0, CUDA_ERROR_NO_DEVICE);
  {
    Unlocked unlocked;
    std::call_once(once, [] {
      raise_file_limit();
      pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
      injecting = true;
      inject();
      injecting = false;
    });
  }
  initialized = true;
}

SIM_CALL(cuDriverGetVersion, kNothing, driverVersion) {
  out(driverVersion) = options().driver_version;
}

// Only the forms that calls had by CUDA 7 are modelled: the plain one, or else its successor.
SIM_CALL(cuGetProcAddress_v2, kNothing, symbol, pfn, cudaVersion, flags, symbolStatus) {
  require(symbol && cudaVersion <= options().driver_version);
  out(pfn) = nullptr;
  if (cudaVersion <= 7000 && flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *pfn = dlsym(self, symbol);
    if (!*pfn) *pfn = dlsym(self, (std::string(symbol) + "_v2").c_str());
  }
  if (symbolStatus) {
    *symbolStatus = *pfn ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  }
}

SIM_CALL(cuDeviceGetCount, kInit, count) { out(count) = options().device_count; }

SIM_CALL(cuDeviceGet, kInit, device, ordinal) {
  require_device(ordinal);
  out(device) = ordinal;
}

SIM_CALL(cuDeviceGetName, kInit, name, len, dev) {
  require_device(dev);
  require(name && len > 0);
  std::snprintf(name, len, "Simulated GPU");
}

SIM_CALL(cuDeviceTotalMem_v2, kInit, bytes, dev) {
  require_device(dev);
  out(bytes) = options().device_memory;
}

SIM_CALL(cuDeviceGetAttribute, kInit, pi, attrib, dev) {
  require_device(dev);
  out(pi) = device_attribute(attrib);
}

}  // namespace sim
