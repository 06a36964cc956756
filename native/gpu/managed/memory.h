#pragma once

#include <mutex>

#include "gpu/managed/prefetcher.h"
#include "gpu/managed/steering.h"

namespace oversub {

// The settings that only managed memory has; oversub/config/settings.py describes them.
struct ManagedOptions {
  bool overflows = false;
  // Otherwise it stands in for paged memory, and is of use only where it can oversubscribe.
  bool asked_for = false;
};

// Managed memory on one GPU. Thread-safe. The driver keeps results right whatever is done here:
// only the charges are a guarantee, and all else is for speed. Callers hold an OwnCalls, except
// around `prepare` and `allocation_at`.
class ManagedMemory {
 public:
  // What is left to do once a call has been queued.
  struct Sequel {
    std::uint64_t call;
    Event earlier_work;
  };

  // For the current context. Throws std::exception if it cannot have managed memory.
  ManagedMemory(const PagerOptions& options, const ManagedOptions& own, bool hooked);

  CUcontext context() const { return context_; }
  // Whether the driver tells where a kernel's arguments are, so that they can be scanned.
  void configure(const PagerOptions& options);
  PagerStats stats();
  // Gives half of the GPU up to paged memory, and returns that half's size.
  Bytes share_gpu();

  // 0 if the host budget has no room. With `overflows` it leaves some for paging, and does not
  // wait. With a stream, the memory is for use in its order. Throws DriverError.
  CUdeviceptr allocate(Bytes size, bool overflows, std::optional<CUstream> stream);
  // False if no allocation of ours starts there.
  bool free(CUdeviceptr address);
  // The program is about to free it through the driver.
  void forget(CUdeviceptr address);
  // The driver cannot free managed memory in stream order, so it is pooled for a later allocation.
  // False if no allocation of ours starts there.
  bool free_in_order(CUdeviceptr address, CUstream stream);
  std::optional<Extent> allocation_at(CUdeviceptr address);
  // The allocations that these words point into, once each.
  std::vector<Operand> find_operands(std::span<const std::uint64_t> words);

  // Before work is queued in `stream`: brings its operands to the GPU, and has the stream wait.
  std::optional<Sequel> prepare(std::span<const Operand> operands, CUstream stream);
  // After it: fetches what is expected next, while it runs.
  void look_ahead(const Sequel& sequel);

  void keep(Extent extent);
  void unkeep(Extent extent);
  void prefetch(Extent extent);
  void evict(Extent extent);

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Pooled {
    Extent extent;
    CUstream stream;
    Event last_use;
  };

  bool follows_calls() const { return prefetcher_ && is_hooked_ && options_.moves; }
  void refresh_capacity();
  void carry_out(const managed::Plan& plan);
  void await(Lock& lock, CUevent event);
  bool is_pooled(CUdeviceptr address) const;
  CUdeviceptr reuse(Bytes size, CUstream stream);
  void trim_pool(Bytes most, bool busy_too);

  CUcontext context_ = nullptr;
  const bool is_hooked_;

  std::mutex mutex_;
  PagerOptions options_;
  managed::Steering steering_;
  std::optional<managed::Prefetcher> prefetcher_;  // Absent where managed memory does not migrate.
  std::vector<Pooled> pool_;                       // Oldest first.
  Bytes reach_ = 0;                                // GPU memory that is free or ours.
  bool shares_gpu_ = false;
  Bytes device_peak_ = 0;
  Duration stalled_{};
};

}  // namespace oversub
