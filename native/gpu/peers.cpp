#include "gpu/peers.h"

#include "gpu/pagers.h"

namespace oversub {

CUresult Peers::set_access(CUdevice owner, CUdevice peer, bool enabled) {
  if (owner == peer || peer < 0 || peer >= kMostGpus) return CUDA_SUCCESS;
  const std::lock_guard lock(mutex_);
  enabled ? by_owner_[owner] |= only(peer) : by_owner_[owner] &= ~only(peer);
  const Pager* pager = pagers().of_device(owner);
  if (!pager) return CUDA_SUCCESS;
  if (enabled) return pager->gpu().access().admit(peer, PeerAccess::Reason::kEnabled);
  pager->gpu().access().dismiss(peer);
  return CUDA_SUCCESS;
}

GpuSet Peers::of(CUdevice owner) {
  const std::lock_guard lock(mutex_);
  return by_owner_[owner];
}

// A hook that came late, or not at all, may have missed the program enabling peer access. Then
// every GPU that is in use is let in.
void Peers::admit_all() {
  const bool saw_everything = hook_saw_cuda_start_ && Ledger::instance().host_pins_reported;
  int count = 0;
  driver().cuDeviceGetCount(&count);
  const std::lock_guard lock(mutex_);
  pagers().for_each([&](const Pager& pager) {
    const Gpu& gpu = pager.gpu();
    for (CUdevice peer = 0; peer < std::min(count, kMostGpus); ++peer) {
      if (by_owner_[gpu.device()] & only(peer) ||
          (!saw_everything && gpu.can_be_peer(peer) && primary_context(peer))) {
        gpu.access().admit(peer, PeerAccess::Reason::kEnabled);
      }
    }
  });
}

void Peers::forget(CUdevice owner) {
  const std::lock_guard lock(mutex_);
  by_owner_.erase(owner);
}

}  // namespace oversub
