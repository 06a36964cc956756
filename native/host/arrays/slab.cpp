#include "host/arrays/slab.h"

#include <algorithm>

namespace oversub::host {

std::optional<Slab::Place> Slab::take(Bytes size) {
  const auto gap = std::ranges::find_if(free_, [&](auto& each) { return each.second >= size; });
  if (gap == free_.end()) return std::nullopt;
  const Place place{gap->first, gap->first >= never_used_from_};
  if (gap->second > size) free_.emplace(gap->first + size, gap->second - size);
  free_.erase(gap);
  never_used_from_ = std::max(never_used_from_, place.offset + size);
  used_ += size;
  return place;
}

void Slab::give_back(Bytes offset, Bytes size) {
  const auto gap = free_.emplace(offset, size).first;
  used_ -= size;
  if (auto after = std::next(gap); after != free_.end() && after->first == offset + size) {
    gap->second += after->second;
    free_.erase(after);
  }
  if (gap == free_.begin()) return;
  if (auto before = std::prev(gap); before->first + before->second == offset) {
    before->second += gap->second;
    free_.erase(gap);
  }
}

}  // namespace oversub::host
