#pragma once

#include <map>
#include <optional>

#include "gpu/pager/chunk.h"

namespace oversub {

// Allocations that were freed in stream order, and are kept for the next request, as the driver's
// pools keep theirs. A loop so gets the same addresses in every step, which spares the remapping,
// lets it be forecast, and leaves its graphs as they are. Guarded by the pager's lock.
class OrderedCache {
 public:
  struct Entry {
    Allocation* allocation;
    Fence freed_at;
  };

  void put(Entry entry);
  // One that is little larger, and that work on `stream` may use at once. Null if there is none.
  Allocation* take(Bytes size, const Timeline& stream);
  Entry take_oldest();

  bool contains(const Allocation& allocation) const {
    return entries_.contains(key_of(allocation));
  }
  Bytes size() const { return size_; }
  std::vector<Extent> extents() const;

 private:
  // The choice goes by address, so that it does not depend on the order of the frees.
  using Key = std::pair<Bytes, CUdeviceptr>;
  static Key key_of(const Allocation& allocation) { return {allocation.size, allocation.base}; }
  Entry remove(std::map<Key, Entry>::iterator entry);

  std::map<Key, Entry> entries_;
  Bytes size_ = 0;
};

}  // namespace oversub
