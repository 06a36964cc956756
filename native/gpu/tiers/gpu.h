#pragma once

#include <cstdint>
#include <memory>

#include "base/bytes.h"
#include "driver/driver.h"
#include "gpu/tiers/host_locations.h"
#include "gpu/tiers/peer_access.h"
#include "gpu/tiers/pinned_pages.h"
#include "gpu/tiers/remap_queue.h"

namespace oversub {

enum class Tier : std::uint8_t { kNone, kDevice, kHost, kSpill };

// The unit in which the driver maps memory.
inline constexpr Bytes kGranule = 2 * kMiB;

// The GPU of the current context, and the driver's virtual memory calls on it. Thread-safe.
class Gpu {
 public:
  using Handle = CUmemGenericAllocationHandle;
  struct Memory {
    Handle handle;
    CUmemLocation location;
  };

  // Throws std::runtime_error if this GPU cannot have paged memory.
  Gpu();

  CUcontext context() const { return context_; }
  CUdevice device() const { return device_; }

  PeerAccess& access() const { return access_; }
  RemapQueue& remaps() const { return remaps_; }
  // Whether some thread is making host memory, which holds up every remap.
  bool is_pinning() const { return pinning_ > 0; }
  bool is_open_to(CUdevice other) const;
  // Whether the hardware lets another GPU reach this one's memory.
  bool can_be_peer(CUdevice other) const;
  // Whether its frames can be handed to another process.
  bool exports() const { return exports_; }

  const HostLocations& host_locations() const { return host_locations_; }
  // Whether kernels can use a chunk that is in host memory. Otherwise its frame is PinnedPages.
  bool maps_host() const { return !host_locations_.empty(); }
  // Why no host frame can be made, and the cure, or "". The second throws it as a runtime_error.
  const std::string& host_tier_problem() const { return host_tier_problem_; }
  void require_host_tier() const;

  Handle create(Tier tier, Bytes size) const { return allocate(tier, size).handle; }
  Memory allocate(Tier tier, Bytes size) const;
  std::unique_ptr<PinnedPages> pin(Bytes size) const;
  // At an address of the program's. Leaves nothing mapped if it throws.
  void map(CUdeviceptr address, Bytes size, Handle handle) const;
  void unmap(CUdeviceptr address, Bytes size) const;

 private:
  friend class Window;

  CUmemLocation own_location() const { return {CU_MEM_LOCATION_TYPE_DEVICE, device_}; }
  CUmemAllocationProp properties(CUmemLocation location) const;
  bool maps_granules(CUmemLocation location) const;
  Memory allocate_at(CUmemLocation location, Bytes size) const;
  void try_host_frame(CUmemLocation location) const;

  CUcontext context_ = nullptr;
  CUdevice device_ = 0;
  HostLocations host_locations_;
  std::string host_tier_problem_;
  bool exports_ = false;
  mutable PeerAccess access_;
  mutable RemapQueue remaps_;
  mutable std::atomic<int> pinning_{0};
};

// A private mapping of one handle, at an address that the program does not know.
class Window {
 public:
  enum class User { kGpu, kCpu };

  Window(const Gpu& gpu, const Gpu::Memory& memory, Bytes size, User user);
  ~Window();
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  CUdeviceptr address() const { return address_; }

 private:
  CUdeviceptr address_ = 0;
  Bytes size_;
};

}  // namespace oversub
