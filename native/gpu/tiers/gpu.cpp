#include "gpu/tiers/gpu.h"

#include <algorithm>

#include "driver/capabilities.h"
#include "gpu/tiers/windows.h"

namespace oversub {
namespace {

struct Pinning {
  explicit Pinning(std::atomic<int>& threads) : count(threads) { ++count; }
  ~Pinning() { --count; }
  std::atomic<int>& count;
};

}  // namespace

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
  if (!maps_granules(own_location())) {
    throw std::runtime_error("this driver cannot map GPU memory in 2 MiB units");
  }
  // A machine without NUMA reports -1 and takes 0.
  int node = 0;
  driver().cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device_);
  host_locations_ = HostLocations(std::max(node, 0), [&](CUmemLocation location) {
    if (hides_host_mapping() || !maps_granules(location)) {
      throw DriverError("cuMemGetAllocationGranularity", CUDA_ERROR_NOT_SUPPORTED);
    }
    try_host_frame(location);
  });
  try {
    if (!maps_host()) pin(kGranule);
  } catch (const DriverError& error) {
    host_tier_problem_ = std::string("the driver gives no host memory to page through: ") +
                         error.what() + ". To page, free some RAM, or use another driver.";
  }
  int as_files = 0;
  driver().cuDeviceGetAttribute(
      &as_files, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device_);
  exports_ = as_files;
}

CUmemAllocationProp Gpu::properties(CUmemLocation location) const {
  const bool exportable = exports_ && location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .requestedHandleTypes =
              exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
          .location = location};
}

bool Gpu::maps_granules(CUmemLocation location) const {
  const CUmemAllocationProp wanted = properties(location);
  std::size_t unit = 0;
  const CUresult status =
      driver().cuMemGetAllocationGranularity(&unit, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  return status == CUDA_SUCCESS && unit > 0 && kGranule % unit == 0;
}

// The CPU must reach it too, for the spill file.
void Gpu::try_host_frame(CUmemLocation location) const {
  const struct Trial {
    ~Trial() { driver().cuMemRelease(memory.handle); }
    Memory memory;
  } trial{allocate_at(location, kGranule)};
  const Window for_gpu(*this, trial.memory, kGranule, Window::User::kGpu);
  const Window for_cpu(*this, trial.memory, kGranule, Window::User::kCpu);
}

void Gpu::require_host_tier() const {
  if (!host_tier_problem_.empty()) throw std::runtime_error(host_tier_problem_);
}

Gpu::Memory Gpu::allocate_at(CUmemLocation location, Bytes size) const {
  const CUmemAllocationProp wanted = properties(location);
  Handle handle;
  OVERSUB_CU(cuMemCreate, &handle, size, &wanted, 0);
  return {handle, location};
}

Gpu::Memory Gpu::allocate(Tier tier, Bytes size) const {
  if (tier == Tier::kDevice) return allocate_at(own_location(), size);
  const Pinning pinning(pinning_);
  CUresult status = CUDA_ERROR_OUT_OF_MEMORY;
  for (const CUmemLocation location : host_locations_.order_for(size)) {
    try {
      return allocate_at(location, size);
    } catch (const DriverError& error) {
      status = error.status;
    }
  }
  throw DriverError("cuMemCreate", status);
}

std::unique_ptr<PinnedPages> Gpu::pin(Bytes size) const {
  const Pinning pinning(pinning_);
  const InContext current(context_);
  return std::make_unique<PinnedPages>(size);
}

void Gpu::map(CUdeviceptr address, Bytes size, Handle handle) const {
  OVERSUB_CU(cuMemMap, address, size, 0, handle, 0);
  const CUresult status = remaps_.run([&] { return access_.open(address, size, device_); });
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

Windows& Windows::instance() {
  static Windows& windows = *new Windows;
  return windows;
}

Window::Window(const Gpu& gpu, const Gpu::Memory& memory, Bytes size, User user) : size_(size) {
  OVERSUB_CU(cuMemAddressReserve, &address_, size, kGranule, 0, 0);
  try {
    Windows::instance().add(address_, size);
    OVERSUB_CU(cuMemMap, address_, size, 0, memory.handle, 0);
    const CUmemAccessDesc access{user == User::kGpu ? gpu.own_location() : memory.location,
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const auto grant = [&] { return driver().cuMemSetAccess(address_, size, &access, 1); };
    const CUresult status = user == User::kGpu ? gpu.remaps().run(grant) : grant();
    if (status != CUDA_SUCCESS) driver().cuMemUnmap(address_, size);
    check(status, "cuMemSetAccess");
  } catch (...) {
    Windows::instance().remove(address_);
    driver().cuMemAddressFree(address_, size);
    throw;
  }
}

Window::~Window() {
  driver().cuMemUnmap(address_, size_);
  Windows::instance().remove(address_);
  driver().cuMemAddressFree(address_, size_);
}

}  // namespace oversub
