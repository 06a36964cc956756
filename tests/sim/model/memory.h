// The unified address space: which addresses are the driver's, and what is mapped at them.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "model/managed.h"
#include "model/physical.h"

namespace sim {

constexpr size_t kGranularity = 2 << 20;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

struct Mapping {
  enum class Kind { kDevice, kStreamOrdered, kPinned, kVmm, kManaged };

  ~Mapping();
  CUdeviceptr end() const { return base + size; }
  CUmemAccess_flags access_from(int location) const;
  void set_access(int location, CUmemAccess_flags flags);

  Kind kind;
  CUdeviceptr base;
  size_t size;
  std::shared_ptr<Physical> physical;
  Context* owner;
  uint64_t id;
  std::map<int, CUmemAccess_flags> access;  // VMM only; other memory is open to every device.
  uint64_t revocations;                     // Lets running work see that it lost this memory.
  bool free_is_queued;
  bool is_registered;  // Pinned, in pages that stay the caller's.
  std::unique_ptr<Managed> managed;
};

using MappingPtr = std::shared_ptr<Mapping>;

class AddressSpace {
 public:
  struct Range {
    CUdeviceptr base;
    size_t size;
  };

  // Inaccessible to the CPU, so that using a device pointer there is a segfault.
  CUdeviceptr reserve(size_t size, size_t alignment);
  void unreserve(Range range);
  // Of size 0 if there is none.
  Range reservation_at(CUdeviceptr address) const;

  CUdeviceptr allocate(Mapping::Kind kind, Context& owner, size_t size);
  void register_pages(Context& owner, Range range);
  CUdeviceptr adopt(Context& owner, std::shared_ptr<Physical> imported);
  void map(CUdeviceptr base, std::shared_ptr<Physical> physical);
  void remove(MappingPtr mapping);
  void remove_owned_by(const Context& owner);

  MappingPtr find(CUdeviceptr address) const;
  // The VMM mappings that make up exactly this range.
  std::vector<MappingPtr> tile(Range range) const;
  bool is_pageable(CUdeviceptr address) const;

 private:
  MappingPtr first_overlap(Range range) const;
  CUdeviceptr allocate_managed(Context& owner, size_t size);
  CUdeviceptr place_in_heap(size_t size);
  void add(Mapping::Kind kind, Range range, std::shared_ptr<Physical> physical, Context* owner);

  std::map<CUdeviceptr, size_t> reservations_;
  std::map<CUdeviceptr, MappingPtr> mappings_;
  CUdeviceptr heap_ = 0, heap_cursor_ = 0;
  uint64_t last_id_ = 0;
};

inline AddressSpace& address_space() { return immortal<AddressSpace>(); }

}  // namespace sim
