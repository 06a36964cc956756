#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "budget/ledger.h"
#include "gpu/tiers/gpu.h"

namespace oversub {

class Frame;
using FramePtr = std::unique_ptr<Frame>;

// One pool's part of an account that other pools may charge too. Thread-safe.
class Tab {
 public:
  explicit Tab(Account& account) : account_(account) {}

  [[nodiscard]] bool charge(Bytes bytes) {
    const bool charged = account_.charge(bytes);
    if (charged) total_ += bytes;
    return charged;
  }
  void refund(Bytes bytes) {
    account_.refund(bytes);
    total_ -= bytes;
  }
  Bytes total() const { return total_; }

 private:
  Account& account_;
  std::atomic<Bytes> total_{0};
};

// Physical memory for one chunk, on the GPU or the host. It is charged when it is made, and
// allocated on first use, so that the slow part needs no lock. One thread uses it at a time.
class Frame {
 public:
  ~Frame();

  Tier tier() const { return tier_; }
  Bytes size() const { return size_; }

  // Destroys the frames that it was traded for, and refunds the change. `allocate` does so too.
  void settle_trade();
  // If it has no memory yet.
  void allocate();
  // Null unless that is what it is made of. It then has no `memory`, and cannot be mapped.
  const PinnedPages* pinned_pages() { return allocate(), pages_.get(); }
  const Gpu::Memory& memory() { return allocate(), memory_.value(); }
  Gpu::Handle handle() { return memory().handle; }
  // The address through which oversub's own copies and kernels reach it.
  CUdeviceptr window();

 private:
  friend class FramePool;
  Frame(const Gpu& gpu, Tier tier, Tab& account, Bytes size, Bytes charge)
      : gpu_(gpu), tier_(tier), account_(account), size_(size), charge_(charge) {}

  const Gpu& gpu_;
  const Tier tier_;
  Tab& account_;
  const Bytes size_;
  Bytes charge_;
  std::optional<Gpu::Memory> memory_;
  std::optional<Window> window_;
  std::unique_ptr<PinnedPages> pages_;
  // Frames of other sizes whose charge this one took over. They go before it is allocated.
  std::vector<FramePtr> replaced_;
};

// Hands out the frames of one tier within its account, and keeps those that come back: a host
// frame costs twenty times more to make than to fill. Not thread-safe; calls no driver function.
class FramePool {
 public:
  static constexpr Bytes kUnlimited = ~Bytes{0};

  FramePool(const Gpu& gpu, Tier tier, Account& account)
      : gpu_(gpu), tier_(tier), account_(account), tab_(account) {}

  // The part of the account that the pool leaves to others.
  void set_slack(Bytes slack) { slack_ = slack; }
  Bytes slack() const { return slack_; }
  // Beside other GPUs' pools: the most that this one may hold for now, and what it can never have.
  void set_share(Bytes allowance, Bytes withheld) { allowance_ = allowance, withheld_ = withheld; }
  // The most that the account's charges can come to, where the driver gives less than the budget.
  void set_ceiling(Bytes ceiling) { ceiling_ = ceiling; }

  // Each returns null if it cannot be done that way.
  FramePtr reuse(Bytes size);
  FramePtr grow(Bytes size);
  // Either of the above, or else trades cached frames of other sizes for one.
  FramePtr claim(Bytes size);

  void put(FramePtr frame);

  // Gives up about `bytes` of cached frames, but keeps `keep`. The caller destroys them.
  std::vector<FramePtr> shed(Bytes bytes, Bytes keep);

  bool has_cached(Bytes size) const { return cache_.contains(size); }
  Bytes cached() const { return cached_; }
  Bytes available() const { return cached_ + room(); }
  Bytes held() const { return tab_.total(); }
  // By how much the account has less room than the slack, or an allowance or ceiling is passed.
  Bytes shortfall() const {
    return std::max({account_.shortfall(slack_), excess(held(), allowance_),
                     excess(account_.charged(), ceiling_)});
  }
  bool is_held_to_ceiling() const { return ceiling_ < excess(account_.capacity(), margin()); }
  // All that the pool could hold, in use or not.
  Bytes capacity() const { return excess(capacity_of_account(), withheld_); }
  Bytes capacity_of_account() const {
    return std::min(excess(account_.capacity(), margin()), ceiling_);
  }

 private:
  // Growth stops short of the slack, so that a jitter in the account does not make and drop frames.
  Bytes margin() const { return slack_ + slack_ / 4; }
  Bytes room() const {
    return std::min({excess(account_.room(), margin()), excess(allowance_, held()),
                     excess(ceiling_, account_.charged())});
  }
  FramePtr pop_smallest();

  const Gpu& gpu_;
  const Tier tier_;
  Account& account_;
  Tab tab_;
  Bytes slack_ = 0;
  Bytes allowance_ = kUnlimited;
  Bytes withheld_ = 0;
  Bytes ceiling_ = kUnlimited;
  Bytes cached_ = 0;
  std::multimap<Bytes, FramePtr> cache_;
};

}  // namespace oversub
