#include "tiers/gpu.h"

#include <algorithm>

namespace oversub {

Gpu::Gpu() {
  OVERSUB_CU(cuCtxGetCurrent, &context_);
  OVERSUB_CU(cuCtxGetDevice, &device_);
  if (device_ >= kMostGpus) {
    throw std::runtime_error("only the first " + std::to_string(kMostGpus) + " GPUs can be paged");
  }
  int remaps = 0;
  OVERSUB_CU(cuDeviceGetAttribute, &remaps, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
             device_);
  if (!remaps) throw std::runtime_error("this GPU has no virtual memory management");
  // A machine without NUMA reports -1 and takes 0.
  driver().cuDeviceGetAttribute(&numa_node_, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device_);
  numa_node_ = std::max(numa_node_, 0);

  for (const Tier tier : {Tier::kDevice, Tier::kHost}) {
    const CUmemAllocationProp wanted = properties(tier);
    std::size_t unit = 0;
    const CUresult status =
        driver().cuMemGetAllocationGranularity(&unit, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (status != CUDA_SUCCESS || unit == 0 || kGranule % unit != 0) {
      throw std::runtime_error(std::string("this driver cannot map ") +
                               (tier == Tier::kHost ? "host" : "GPU") + " memory in 2 MiB units");
    }
  }
  int as_files = 0;
  driver().cuDeviceGetAttribute(
      &as_files, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device_);
  exports_ = as_files;
}

CUmemLocation Gpu::location(Tier tier) const {
  if (tier == Tier::kDevice) return {CU_MEM_LOCATION_TYPE_DEVICE, device_};
  return {CU_MEM_LOCATION_TYPE_HOST_NUMA, numa_node_};
}

CUmemAllocationProp Gpu::properties(Tier tier) const {
  const bool exportable = exports_ && tier == Tier::kDevice;
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes =
              exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
          .location = location(tier)};
}

Gpu::Handle Gpu::create(Tier tier, Bytes size) const {
  const CUmemAllocationProp wanted = properties(tier);
  Handle handle;
  OVERSUB_CU(cuMemCreate, &handle, size, &wanted, 0);
  return handle;
}

void Gpu::map_for(Tier user, CUdeviceptr address, Bytes size, Handle handle) const {
  OVERSUB_CU(cuMemMap, address, size, 0, handle, 0);
  const CUmemAccessDesc access{location(user), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const CUresult status = driver().cuMemSetAccess(address, size, &access, 1);
  if (status != CUDA_SUCCESS) driver().cuMemUnmap(address, size);
  check(status, "cuMemSetAccess");
}

void Gpu::map(CUdeviceptr address, Bytes size, Handle handle) const {
  OVERSUB_CU(cuMemMap, address, size, 0, handle, 0);
  const CUresult status = access_.open(address, size, device_);
  if (status != CUDA_SUCCESS) driver().cuMemUnmap(address, size);
  check(status, "cuMemSetAccess");
}

void Gpu::unmap(CUdeviceptr address, Bytes size) const {
  check(access_.unmap(address, size), "cuMemUnmap");
}

bool Gpu::is_open_to(CUdevice other) const {
  return other == device_ || (other >= 0 && other < kMostGpus && (access_.peers() & only(other)));
}

bool Gpu::can_be_peer(CUdevice other) const {
  if (other == device_ || other < 0 || other >= kMostGpus) return false;
  int can = 0;
  return driver().cuDeviceCanAccessPeer(&can, other, device_) == CUDA_SUCCESS && can;
}

Window::Window(const Gpu& gpu, Gpu::Handle handle, Bytes size, User user) : size_(size) {
  OVERSUB_CU(cuMemAddressReserve, &address_, size, kGranule, 0, 0);
  try {
    gpu.map_for(user == User::kGpu ? Tier::kDevice : Tier::kHost, address_, size, handle);
  } catch (...) {
    driver().cuMemAddressFree(address_, size);
    throw;
  }
}

Window::~Window() {
  driver().cuMemUnmap(address_, size_);
  driver().cuMemAddressFree(address_, size_);
}

}  // namespace oversub
