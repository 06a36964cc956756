// Tensor maps and textures: operands whose addresses a scan of a kernel's arguments cannot find.
#pragma once

#include <cstring>
#include <map>

#include "model/memory.h"

namespace sim {

// The contents of a CUtensorMap.
struct TensorMap {
  static TensorMap from(const CUtensorMap& opaque) {
    TensorMap map;
    std::memcpy(&map, &opaque, sizeof map);
    return map;
  }
  void store(CUtensorMap& opaque) const {
    opaque = {};
    std::memcpy(&opaque, this, sizeof *this);
  }

  static constexpr uint64_t kMask = 0xA5C3'96E1'5A3C'691Eull;
  CUdeviceptr address() const { return masked_address ^ kMask; }
  void set_address(const void* address) { masked_address = uintptr_t(address) ^ kMask; }

  uint64_t masked_address;
  uint64_t size;  // From the first byte of the tensor to its last.
};

struct Textures : std::map<CUtexObject, AddressSpace::Range> {
  CUtexObject last_handle = 0;
};

inline Textures& textures() { return immortal<Textures>(); }

}  // namespace sim
