#pragma once

#include "gpu/pager/error.h"
#include "gpu/pager/limits.h"
#include "policy/thrashing.h"

namespace oversub {

enum class Lack { kMemory, kHost, kSpill, kDisk, kAddresses };

// What the user is told when memory runs out or thrashes: the limit, who holds it, and the cure.
class Explainer {
 public:
  Explainer(const PagerOptions& options, const Tiers& tiers, const Chunks& chunks,
            const Limits& limits)
      : options_(options), tiers_(tiers), chunks_(chunks), limits_(limits) {}

  PagingError cannot_allocate(Bytes size, Lack lack, const std::string& why = "") const;
  // Where a kernel can use data.
  std::string operand_memory() const;
  PagingError cannot_run(Bytes operands, const std::string& why) const;
  // `stalled` is how long calls have waited in all.
  void watch_for_thrashing(Duration stalled);

 private:
  std::string describe_tiers() const;
  std::string cure_for(Lack lack) const;
  Bytes largest_request(Lack lack) const;
  PagingError no_room(const std::string& problem, const std::string& cure) const;

  const PagerOptions& options_;
  const Tiers& tiers_;
  const Chunks& chunks_;
  const Limits& limits_;
  ThrashMeter thrash_meter_;
};

}  // namespace oversub
