#pragma once

#include "gpu/pager/blocks.h"
#include "gpu/pager/explainer.h"
#include "gpu/pager/ordered_cache.h"

namespace oversub {

// Promises room in some tier at allocation, so that running out is an error there and not in a
// kernel. Takes freed memory back once nothing uses it.
class Allocator {
 public:
  Allocator(Monitor& monitor, const PagerOptions& options, Tiers& tiers, Chunks& chunks,
            const DemandQueue& demands, Limits& limits, const Explainer& explainer,
            TableSearch& search, MoveEngine& engine, Blocks& blocks)
      : monitor_(monitor),
        options_(options),
        tiers_(tiers),
        chunks_(chunks),
        demands_(demands),
        limits_(limits),
        explainer_(explainer),
        search_(search),
        engine_(engine),
        blocks_(blocks) {}
  // Unmaps everything, with no wait.
  ~Allocator();

  // With a `stream`, it is for use in that stream's order.
  CUdeviceptr allocate(Bytes size, const Timeline* stream = nullptr);
  // False if no allocation starts there. With `after`, it is freed in stream order, with no wait.
  // Otherwise all earlier work has finished, or `Fences::failure` says why it never will.
  bool free(CUdeviceptr address, std::optional<Fence> after);
  // Returns the memory of freed allocations that nothing uses any more.
  void reap();
  // Frees what is cached of stream-ordered memory. The second, only once the program has been idle.
  void trim_cache() { trim_cache_to(0); }
  void trim_cache_if_idle();
  bool is_ordered(CUdeviceptr address) const {
    const Allocation* allocation = chunks_.table.find(address);
    return allocation && allocation->is_ordered;
  }
  const OrderedCache& cache() const { return cache_; }

  // Those that wait for their last users, apart from any that are being reaped.
  std::span<const std::shared_ptr<Allocation>> freed() const { return freed_; }
  bool is_reaping() const { return reaping_ > 0; }

 private:
  CUdeviceptr reuse(Bytes size, const Timeline& stream);
  bool is_worth_caching(const Allocation& allocation) const;
  void trim_cache_for(Bytes size);
  void trim_cache_to(Bytes size);
  FenceSet withdraw(Allocation& allocation, std::optional<Fence> after);
  void reserve_room(Bytes size);
  void back(Allocation& allocation, Tier tier, std::vector<FramePtr>& frames);
  void await_work(const FenceSet& work);
  void await_reaping(const Allocation* only);

  Monitor& monitor_;
  const PagerOptions& options_;
  Tiers& tiers_;
  Chunks& chunks_;
  const DemandQueue& demands_;
  Limits& limits_;
  const Explainer& explainer_;
  TableSearch& search_;
  MoveEngine& engine_;
  Blocks& blocks_;

  std::vector<std::shared_ptr<Allocation>> freed_;
  int reaping_ = 0;
  OrderedCache cache_;
  std::uint64_t calls_seen_ = 0;
  Instant last_active_{};
};

}  // namespace oversub
