#include "gpu/pager/address_space.h"

#include <algorithm>

namespace oversub {

AddressSpace::AddressSpace(Extent range) : range_(range) {
  if (range.size > 0) unused_[range.address] = range.size;
}

std::optional<Extent> AddressSpace::take(Bytes size, Bytes unit) {
  for (const CUdeviceptr from : {cursor_, range_.address}) {
    auto gap = unused_.upper_bound(from);
    if (gap != unused_.begin()) --gap;
    for (; gap != unused_.end(); ++gap) {
      const Extent taken{round_up(std::max(gap->first, from), unit), round_up(size, unit)};
      const CUdeviceptr end = gap->first + gap->second;
      if (taken.end() > end) continue;
      gap->second = taken.address - gap->first;
      if (gap->second == 0) unused_.erase(gap);
      cursor_ = taken.end();
      if (cursor_ < end) unused_[cursor_] = end - cursor_;
      return taken;
    }
  }
  return std::nullopt;
}

Bytes AddressSpace::largest_gap() const {
  Bytes largest = 0;
  for (const auto& gap : unused_) largest = std::max(largest, gap.second);
  return largest;
}

void AddressSpace::give(Extent extent) {
  const auto gap = unused_.emplace(extent.address, extent.size).first;
  const auto merge_next = [&](auto left) {
    const auto right = std::next(left);
    if (right == unused_.end() || left->first + left->second != right->first) return;
    left->second += right->second;
    unused_.erase(right);
  };
  merge_next(gap);
  if (gap != unused_.begin()) merge_next(std::prev(gap));
}

}  // namespace oversub
