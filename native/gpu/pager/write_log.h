#pragma once

#include <map>
#include <optional>

#include "gpu/pager/address_space.h"
#include "gpu/pager/fences.h"

namespace oversub {

// An address that a call is given, and so may store a pointer at, or load one from.
struct Place {
  CUdeviceptr address;
  Extent block;
  Extent allocation;
  bool is_paged;
  bool is_pinned = false;
  // It may store anywhere in the block. Otherwise it does so from `address` on, or not at all.
  bool anywhere = false;
};

// The places that calls have named since those were last scanned. Guarded by the pager's lock.
class WriteLog {
 public:
  // How much is read from the address on, where not all of the block is.
  static constexpr Bytes kWindow = 64 * kKiB;

  struct Entry {
    Place place;
    FenceSet users;
    // Once this has passed, all of the block is to be read.
    std::optional<FenceSet> whole_after;
    std::uint64_t added_in = 0;  // The latest scan that had begun.
    bool finished = false;       // Its users had, when the scan under way read it.

    Extent window() const {
      return {place.address, std::min<Bytes>(kWindow, place.block.end() - place.address)};
    }
  };

  void add(Place place, const FenceSet& users, std::uint64_t scan) {
    const bool crowded = entries_.size() >= kMostWindows;
    if (crowded || place.block.size <= kWindow || !place.block.contains(place.address)) {
      place.address = place.block.address;
    }
    Entry& entry = entries_.try_emplace(place.address, Entry{place}).first->second;
    // A pool may have cut the same memory differently since.
    if (entry.place.allocation == place.allocation)
      place.block = hull(place.block, entry.place.block);
    entry.place = place;
    entry.users.add(users);
    if ((place.anywhere || crowded) && !entry.whole_after) entry.whole_after = users;
    entry.added_in = scan;
    entry.finished = false;
  }
  void forget(Extent range) {
    entries_.erase(entries_.lower_bound(range.address), entries_.lower_bound(range.end()));
  }
  void forget_finished() {
    std::erase_if(entries_, [](const auto& entry) { return entry.second.finished; });
  }
  template <class Visit>
  void for_each(Visit visit) {
    for (auto& entry : entries_) visit(entry.second);
  }

 private:
  // Past this many, a block has one entry, however many addresses in it are named.
  static constexpr std::size_t kMostWindows = 4096;

  std::map<CUdeviceptr, Entry> entries_;
};

}  // namespace oversub
