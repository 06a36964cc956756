#pragma once

#include <set>
#include <utility>

#include "budget/gpu_share.h"
#include "gpu/pager/backlog.h"
#include "gpu/pager/host_tier_share.h"
#include "gpu/pager/mover.h"
#include "gpu/pager/residence.h"

namespace oversub {

// The current context's GPU and streams, and a share of each tier.
struct Tiers {
  Tiers(const std::string& spill_dir, std::function<void()> wake)
      : host_share(spill_dir, std::move(wake)) {}

  Gpu gpu;
  Account device_account;
  GpuShare gpu_share{uuid_of(gpu.device()), device_account};
  HostTierShare host_share;
  SpillFile& spill = host_share.spill();
  Fences fences{gpu.context()};
  Mover mover{gpu, spill, kMaxMoves};
};

// The program's data: where each chunk is, how it has been used, and what it adds up to.
struct Chunks {
  explicit Chunks(Tiers& tiers)
      : residence(table, tiers.gpu, tiers.device_account, Ledger::instance().host, tiers.spill) {}

  std::span<Chunk> of(Extent extent) const;
  // The allocation as the program asked for it, if `address` is inside.
  std::optional<Extent> requested_extent(CUdeviceptr address) const;
  bool is_on_device(Extent extent) const;
  // The size of the chunks that these ranges touch: of all of them, or of those in one tier.
  Bytes footprint(std::span<const Extent> extents, std::optional<Tier> only) const;
  void set_keeps(Chunk& chunk, int keeps);
  void add_size(Bytes allocation);
  void remove_size(Bytes allocation);
  // The largest that there has been since the last call.
  Bytes take_largest_allocation() { return std::exchange(largest_lately, largest_allocation); }
  Bytes live() const { return allocated - pooled; }

  Table table;
  Backlog backlog{table};
  Residence residence;
  Forecaster forecaster;
  std::atomic<std::uint64_t> calls{0};  // Those on the fast path count too, and take no lock.
  Bytes allocated = 0;                  // Promised to the program, whether backed yet or not.
  Bytes pooled = 0;                     // The part of that which lies unused in a framework's pool.
  std::multiset<Bytes> allocation_sizes;
  std::atomic<Bytes> largest_allocation{0};  // It is read with no lock.
  Bytes largest_lately = 0;
  Bytes kept_on_device = 0;
  Bytes kept_on_host = 0;
};

}  // namespace oversub
