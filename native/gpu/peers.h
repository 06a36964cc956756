#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "gpu/tiers/peer_access.h"

namespace oversub {

// Which GPUs the program has let reach each other's memory, before or after they have pagers.
// Thread-safe. Callers hold a KeepAlive, or the registry's lock.
class Peers {
 public:
  CUresult set_access(CUdevice owner, CUdevice peer, bool enabled);
  GpuSet of(CUdevice owner);
  // Opens each pager's memory to its GPU's peers. For when there is a new pager.
  void admit_all();
  void forget(CUdevice owner);
  void note_hook_saw_cuda_start() { hook_saw_cuda_start_ = true; }

 private:
  std::mutex mutex_;
  std::map<CUdevice, GpuSet> by_owner_;
  std::atomic<bool> hook_saw_cuda_start_{false};
};

}  // namespace oversub
