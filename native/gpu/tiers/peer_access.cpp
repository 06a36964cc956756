#include "gpu/tiers/peer_access.h"

#include <bit>

namespace oversub {

CUresult set_access(CUdeviceptr address, Bytes size, GpuSet gpus, CUmemAccess_flags flags) {
  CUmemAccessDesc rights[kMostGpus];
  std::size_t count = 0;
  for (; gpus != 0; gpus &= gpus - 1) {
    rights[count++] = {{CU_MEM_LOCATION_TYPE_DEVICE, std::countr_zero(gpus)}, flags};
  }
  return driver().cuMemSetAccess(address, size, rights, count);
}

CUresult PeerAccess::admit(CUdevice peer, Reason reason) {
  std::atomic<GpuSet>& admitted = reason == Reason::kEnabled ? enabled_ : copying_;
  if (admitted & only(peer)) return CUDA_SUCCESS;
  std::lock_guard lock(changing_peers_);
  if (!(peers() & only(peer))) {
    for (const auto& [address, size] : mappings_) {
      if (const CUresult status = set_access(address, size, only(peer))) return status;
    }
  }
  admitted |= only(peer);
  return CUDA_SUCCESS;
}

void PeerAccess::dismiss(CUdevice peer) {
  std::lock_guard lock(changing_peers_);
  if (!(enabled_.fetch_and(~only(peer)) & ~copying_ & only(peer))) return;
  // Access that could not be taken away does no harm, and goes with the mapping.
  for (const auto& [address, size] : mappings_) {
    set_access(address, size, only(peer), CU_MEM_ACCESS_FLAGS_PROT_NONE);
  }
}

CUresult PeerAccess::open(CUdeviceptr address, Bytes size, CUdevice owner) {
  std::shared_lock steady(changing_peers_);
  if (const CUresult status = set_access(address, size, only(owner) | peers())) return status;
  std::lock_guard lock(mutex_);
  mappings_[address] = size;
  return CUDA_SUCCESS;
}

CUresult PeerAccess::unmap(CUdeviceptr address, Bytes size) {
  std::shared_lock steady(changing_peers_);
  if (const CUresult status = driver().cuMemUnmap(address, size)) return status;
  std::lock_guard lock(mutex_);
  mappings_.erase(address);
  return CUDA_SUCCESS;
}

}  // namespace oversub
