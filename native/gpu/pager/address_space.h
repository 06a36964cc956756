#pragma once

#include <cuda.h>

#include <algorithm>
#include <map>
#include <optional>
#include <span>

#include "base/bytes.h"

namespace oversub {

struct Extent {
  CUdeviceptr address;
  Bytes size;

  CUdeviceptr end() const { return address + size; }
  bool contains(CUdeviceptr place) const { return place - address < size; }
  bool contains(Extent other) const { return other.address >= address && other.end() <= end(); }
  bool overlaps(Extent other) const { return other.address < end() && address < other.end(); }
  auto operator<=>(const Extent&) const = default;
};

inline Extent hull(Extent one, Extent other) {
  const CUdeviceptr start = std::min(one.address, other.address);
  return {start, std::max(one.end(), other.end()) - start};
}

inline Extent overlap(Extent one, Extent other) {
  const CUdeviceptr start = std::max(one.address, other.address);
  return {start, excess(std::min(one.end(), other.end()), start)};
}

// Null if none contains `address`.
inline const Extent* extent_at(std::span<const Extent> sorted, CUdeviceptr address) {
  const auto next = std::ranges::upper_bound(sorted, address, {}, &Extent::address);
  return next != sorted.begin() && next[-1].contains(address) ? &next[-1] : nullptr;
}

// Hands out the addresses of one range. It goes round the range before it reuses any, so that a
// stale pointer names nothing for as long as possible.
class AddressSpace {
 public:
  AddressSpace() = default;
  explicit AddressSpace(Extent range);

  bool contains(CUdeviceptr address) const { return address - range_.address < range_.size; }
  // Starts and ends on a multiple of `unit`.
  std::optional<Extent> take(Bytes size, Bytes unit);
  void give(Extent extent);
  Bytes largest_gap() const;

 private:
  Extent range_{};
  std::map<CUdeviceptr, Bytes> unused_;
  CUdeviceptr cursor_ = 0;
};

}  // namespace oversub
