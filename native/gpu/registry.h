#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>

#include "gpu/managed/memory.h"
#include "gpu/pagers.h"
#include "gpu/peers.h"

namespace oversub {

// Allocations from this size up are paged; smaller ones stay with the driver.
inline constexpr Bytes kSmallestPaged = kGranule;

// Makes the process's pagers or managed memory, with the program's first allocation on each GPU,
// and ends them with their contexts. Thread-safe, and never destroyed.
class GpuRegistry {
 public:
  static GpuRegistry& instance();

  // `hook_problem` gives the reason that the hook cannot be used, or "". It is asked once, on a
  // thread with a context.
  void configure(const PagerOptions& options, std::function<std::string()> hook_problem);
  void allow_oversized(bool allow);
  // Must come before `configure`. Without it, oversub never allocates managed memory.
  void use_managed(const ManagedOptions& options);

  // Unlike `pagers().for_each`, this is safe on a thread that is not the program's, because no
  // context can be destroyed meanwhile. `visit` must not call the registry.
  void for_each_pager(const std::function<void(Pager&)>& visit);
  // The pager for the current context, made if need be. Null if that context cannot have one.
  Pager* open(CUcontext context);
  // Likewise, if managed memory is in use. There is a pager as well only once that overflows.
  ManagedMemory* managed() const { return managed_; }
  ManagedMemory* open_managed(CUcontext context);
  bool serves(CUcontext context) const;
  // The context, which is current, is about to be destroyed.
  void close(CUcontext context);
  Peers& peers() { return peers_; }
  // False once the pager is known to run without the hook.
  bool hooked() const { return hooked_; }
  MemGetInfo mem_get_info() const { return mem_get_info_; }
  Ipc ipc() const { return ipc_; }

  // Gives null for a request that no tier can hold, and tells `failure::refuse` why.
  CUdeviceptr allocate(Pager& pager, Bytes size, const Timeline* stream = nullptr);
  // The same, or nothing at all if the request overflows, and is for the pager.
  std::optional<CUdeviceptr> allocate(ManagedMemory& memory, Bytes size,
                                      std::optional<CUstream> stream = std::nullopt);

  // Of all GPUs together.
  PagerStats stats();

 private:
  GpuRegistry();
  Pager* make_pager();
  void after_fork_in_child();
  std::string check_hook();
  void tell_of_other_context();
  void apply_options();
  PagerOptions pager_options();

  std::mutex mutex_;
  std::optional<PagerOptions> options_;
  bool allow_oversized_ = false;
  std::function<std::string()> hook_problem_;
  std::atomic<MemGetInfo> mem_get_info_{MemGetInfo::kReal};
  std::atomic<Ipc> ipc_{Ipc::kPaged};
  std::atomic<ManagedMemory*> managed_{nullptr};
  std::optional<ManagedOptions> managed_options_;
  std::atomic<bool> wants_managed_{false};
  Peers peers_;
  bool overflowed_ = false;
  std::atomic<bool> hooked_{true};
  std::atomic<bool> forked_{false};
  std::atomic<bool> has_used_gpu_{false};
  std::string unavailable_;
  bool told_of_other_context_ = false;
};

}  // namespace oversub
