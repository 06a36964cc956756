#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>

#include "pager/pager.h"

namespace oversub {

// Allocations from this size up are paged; smaller ones stay with the driver.
inline constexpr Bytes kSmallestPaged = kGranule;

// The process's pager, which is made with the program's first allocation, and what has gone wrong.
// Thread-safe, and never destroyed.
class Session {
 public:
  static Session& instance();

  // `hook_problem` gives the reason that the hook cannot be used, or "". It is asked once, on a
  // thread with a context.
  void configure(const PagerOptions& options, std::function<std::string()> hook_problem);
  void allow_oversized(bool allow);

  // Null before the first allocation, and in a forked child.
  Pager* pager() const { return pager_; }
  // The pager for the current context, made if need be. Null if that context cannot have one.
  Pager* open(CUcontext context);
  // The context, which is current, is about to be destroyed.
  void close(CUcontext context);
  // False once the pager is known to run without the hook.
  bool hooked() const { return hooked_; }

  // Gives null for a request that no tier can hold, and keeps the reason.
  CUdeviceptr allocate(Pager& pager, Bytes size);
  void refuse(const std::string& reason);
  // The reason for the latest refusal, once.
  std::string take_refusal();

  // A call was cancelled. The program may not have checked, so all later results must fail too.
  void poison(const std::string& reason, CUresult status);
  CUresult poisoned() const { return poison_; }
  void explain_fault();

  PagerStats stats();

 private:
  Session();
  Pager* make_pager();

  std::mutex mutex_;
  std::optional<PagerOptions> options_;
  bool allow_oversized_ = false;
  std::function<std::string()> hook_problem_;
  std::atomic<Pager*> pager_{nullptr};
  std::atomic<bool> hooked_{true};
  std::atomic<bool> forked_{false};
  std::atomic<bool> told_of_fork_{false};
  std::string unavailable_;
  bool told_of_other_context_ = false;

  std::mutex refusal_mutex_;
  std::string refusal_;
  std::atomic<CUresult> poison_{CUDA_SUCCESS};
  std::atomic<bool> fault_explained_{false};
};

}  // namespace oversub
