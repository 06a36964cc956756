#include "model/memory.h"

#include <sys/mman.h>

#include "model/context.h"

namespace sim {
namespace {

constexpr size_t kHeapSize = 64ull << 30;
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr size_t kLargestReservation = 256ull << 30;  // Shadow memory takes most addresses.
#else
constexpr size_t kLargestReservation = 64ull << 40;
#endif

void* as_pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUdeviceptr map_nothing(CUdeviceptr address, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* mapped = mmap(as_pointer(address), size, PROT_NONE, flags, -1, 0);
  require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return reinterpret_cast<CUdeviceptr>(mapped);
}

CUdeviceptr map_nothing_aligned(size_t size, size_t alignment) {
  CUdeviceptr start = map_nothing(0, size + alignment);
  CUdeviceptr base = round_up(start, alignment);
  if (base > start) munmap(as_pointer(start), base - start);
  munmap(as_pointer(base + size), start + alignment - base);
  return base;
}

}  // namespace

Mapping::~Mapping() {
  if (is_registered) return;
  if (kind == Kind::kPinned || kind == Kind::kManaged) munmap(as_pointer(base), physical->size);
}

CUmemAccess_flags Mapping::access_from(int location) const {
  if (kind == Kind::kVmm) {
    auto found = access.find(location);
    return found == access.end() ? CU_MEM_ACCESS_FLAGS_PROT_NONE : found->second;
  }
  bool reachable = kind == Kind::kPinned || kind == Kind::kManaged || location != kHost;
  return reachable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

void Mapping::set_access(int location, CUmemAccess_flags flags) {
  CUmemAccess_flags before = access_from(location);
  access[location] = flags;
  if (location != kHost) {
    revocations += flags < before;
  } else if (flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) {
    physical->map_for_cpu(as_pointer(base), flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  } else if (flags != before) {
    map_nothing(base, size);
  }
}

CUdeviceptr AddressSpace::reserve(size_t size, size_t alignment) {
  require(size <= kLargestReservation, CUDA_ERROR_OUT_OF_MEMORY);
  CUdeviceptr base = map_nothing_aligned(size, alignment);
  reservations_[base] = size;
  return base;
}

void AddressSpace::unreserve(Range range) {
  Range reserved = reservation_at(range.base);
  require(range.size && reserved.base == range.base && reserved.size == range.size);
  require(!first_overlap(range));
  reservations_.erase(range.base);
  munmap(as_pointer(range.base), range.size);
}

AddressSpace::Range AddressSpace::reservation_at(CUdeviceptr address) const {
  auto after = reservations_.upper_bound(address);
  if (after == reservations_.begin()) return {};
  auto [base, size] = *std::prev(after);
  return address - base < size ? Range{base, size} : Range{};
}

// Next fit, so that a freed address stays unmapped for long and a late use of it faults.
CUdeviceptr AddressSpace::place_in_heap(size_t size) {
  if (!heap_) heap_ = heap_cursor_ = map_nothing_aligned(kHeapSize, kGranularity);
  size_t alignment = size >= kGranularity ? kGranularity : 512;
  for (int laps = 0; laps < 2;) {
    CUdeviceptr base = round_up(heap_cursor_, alignment);
    if (base + size > heap_ + kHeapSize) {
      heap_cursor_ = heap_;
      ++laps;
    } else if (MappingPtr taken = first_overlap({base, size})) {
      heap_cursor_ = taken->end();
    } else {
      heap_cursor_ = base + size;
      return base;
    }
  }
  throw Error{CUDA_ERROR_OUT_OF_MEMORY};
}

CUdeviceptr AddressSpace::allocate_managed(Context& owner, size_t size) {
  size_t rounded = round_up(size, 4096);
  auto physical = std::make_shared<Physical>(kUnplaced, rounded);
  CUdeviceptr base = map_nothing_aligned(rounded, kGranularity);
  physical->map_for_cpu(as_pointer(base), true);
  add(Mapping::Kind::kManaged, {base, size}, std::move(physical), &owner);
  mappings_[base]->managed = std::make_unique<Managed>(owner.device, size);
  return base;
}

CUdeviceptr AddressSpace::allocate(Mapping::Kind kind, Context& owner, size_t size) {
  bool pinned = kind == Mapping::Kind::kPinned;
  require(size <= kHeapSize, CUDA_ERROR_OUT_OF_MEMORY);
  if (kind == Mapping::Kind::kManaged) return allocate_managed(owner, size);
  auto physical = std::make_shared<Physical>(pinned ? kHost : owner.device, round_up(size, 512));
  CUdeviceptr base =
      pinned ? reinterpret_cast<CUdeviceptr>(physical->map_resident()) : place_in_heap(size);
  add(kind, {base, size}, std::move(physical), &owner);
  return base;
}

void AddressSpace::register_pages(Context& owner, Range range) {
  require(range.base && range.size);
  require(!first_overlap(range), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  add(Mapping::Kind::kPinned, range, std::make_shared<Physical>(kHost, range.size), &owner);
  mappings_[range.base]->is_registered = true;
}

CUdeviceptr AddressSpace::adopt(Context& owner, std::shared_ptr<Physical> imported) {
  const Range range{place_in_heap(imported->size), imported->size};
  add(Mapping::Kind::kDevice, range, std::move(imported), &owner);
  return range.base;
}

void AddressSpace::map(CUdeviceptr base, std::shared_ptr<Physical> physical) {
  Range range{base, physical->size}, reserved = reservation_at(base);
  require(base % kGranularity == 0 && base + range.size <= reserved.base + reserved.size);
  require(!first_overlap(range));
  add(Mapping::Kind::kVmm, range, std::move(physical), nullptr);
}

void AddressSpace::add(Mapping::Kind kind, Range range, std::shared_ptr<Physical> physical,
                       Context* owner) {
  mappings_[range.base].reset(
      new Mapping{kind, range.base, range.size, std::move(physical), owner, ++last_id_});
}

void AddressSpace::remove(MappingPtr mapping) {
  if (mapping->kind == Mapping::Kind::kVmm) {
    mapping->set_access(kHost, CU_MEM_ACCESS_FLAGS_PROT_NONE);
  }
  ++mapping->revocations;
  mappings_.erase(mapping->base);
}

void AddressSpace::remove_owned_by(const Context& owner) {
  for (auto [base, mapping] : std::map(mappings_)) {
    if (mapping->owner == &owner) remove(mapping);
  }
}

MappingPtr AddressSpace::first_overlap(Range range) const {
  auto after = mappings_.upper_bound(range.base);
  if (after != mappings_.begin() && std::prev(after)->second->end() > range.base) {
    return std::prev(after)->second;
  }
  bool inside = after != mappings_.end() && after->first - range.base < range.size;
  return inside ? after->second : nullptr;
}

MappingPtr AddressSpace::find(CUdeviceptr address) const { return first_overlap({address, 1}); }

std::vector<MappingPtr> AddressSpace::tile(Range range) const {
  require(range.size > 0);
  std::vector<MappingPtr> tiles;
  for (CUdeviceptr at = range.base; at != range.base + range.size; at = tiles.back()->end()) {
    MappingPtr mapping = find(at);
    require(mapping && mapping->kind == Mapping::Kind::kVmm && mapping->base == at);
    tiles.push_back(mapping);
  }
  return tiles;
}

bool AddressSpace::is_pageable(CUdeviceptr address) const {
  bool in_heap = heap_ && address - heap_ < kHeapSize;
  return !in_heap && !reservation_at(address).size && !find(address);
}

}  // namespace sim
