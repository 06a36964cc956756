#pragma once

#include <cuda.h>

#include <deque>
#include <map>
#include <utility>

#include "base/bytes.h"

namespace oversub {

// Follows the physical memory that a program maps itself, which lives until it has been both
// released and unmapped. Each piece gets a made-up address, as its key. Not thread-safe.
class MappedHandles {
 public:
  using Handle = CUmemGenericAllocationHandle;

  CUdeviceptr create(Handle handle, Bytes size) {
    const CUdeviceptr key = keys_[handle] = std::exchange(next_key_, next_key_ + size);
    references_[key] = 1;
    return key;
  }
  void map(CUdeviceptr address, Handle handle) {
    if (const auto key = keys_.find(handle); key != keys_.end())
      ++references_[mapped_[address] = key->second];
  }

  // These two give the keys of the memory that has now gone.
  std::deque<CUdeviceptr> release(Handle handle) {
    std::deque<CUdeviceptr> gone;
    if (const auto entry = keys_.extract(handle)) drop(entry.mapped(), gone);
    return gone;
  }
  std::deque<CUdeviceptr> unmap(CUdeviceptr address, Bytes size) {
    std::deque<CUdeviceptr> gone;
    auto each = mapped_.lower_bound(address);
    for (; each != mapped_.end() && each->first - address < size; each = mapped_.erase(each))
      drop(each->second, gone);
    return gone;
  }

 private:
  void drop(CUdeviceptr key, std::deque<CUdeviceptr>& gone) {
    if (--references_.at(key) > 0) return;
    references_.erase(key);
    gone.push_back(key);
  }

  CUdeviceptr next_key_ = CUdeviceptr{1} << 63;
  std::map<CUdeviceptr, int> references_;
  std::map<Handle, CUdeviceptr> keys_;
  std::map<CUdeviceptr, CUdeviceptr> mapped_;  // The key at each address.
};

}  // namespace oversub
