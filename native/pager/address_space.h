#pragma once

#include <cuda.h>

#include <map>
#include <optional>

#include "common/bytes.h"

namespace oversub {

struct Extent {
  CUdeviceptr address;
  Bytes size;

  CUdeviceptr end() const { return address + size; }
  auto operator<=>(const Extent&) const = default;
};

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
