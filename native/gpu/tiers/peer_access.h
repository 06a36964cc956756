#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "base/bytes.h"
#include "driver/driver.h"

namespace oversub {

inline constexpr int kMostGpus = 64;
// Bit n stands for GPU n.
using GpuSet = std::uint64_t;
inline GpuSet only(CUdevice device) { return GpuSet{1} << device; }

// Lets these GPUs read and write a mapped range, or with `PROT_NONE`, takes that away.
CUresult set_access(CUdeviceptr address, Bytes size, GpuSet gpus,
                    CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE);

// Which GPUs can reach one GPU's paged addresses. Enabling peer access does not cover mapped
// memory, so each mapping is opened to the peers as it is made, and all of them when a peer is
// added. Thread-safe.
class PeerAccess {
 public:
  // The program has enabled it, or has had a GPU copy or fill another's memory, which needs no
  // enabling.
  enum class Reason { kEnabled, kCopies };

  // The peers are as they were if it fails.
  CUresult admit(CUdevice peer, Reason reason);
  // Undoes `kEnabled`.
  void dismiss(CUdevice peer);
  GpuSet peers() const { return enabled_ | copying_; }

  // Opens a new mapping to its own GPU and the peers.
  CUresult open(CUdeviceptr address, Bytes size, CUdevice owner);
  CUresult unmap(CUdeviceptr address, Bytes size);

 private:
  std::shared_mutex changing_peers_;  // Shared by those who map and unmap.
  std::atomic<GpuSet> enabled_{0};
  std::atomic<GpuSet> copying_{0};
  std::mutex mutex_;
  std::map<CUdeviceptr, Bytes> mappings_;
};

}  // namespace oversub
