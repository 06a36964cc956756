#include "gpu/pager/unpaged_memory.h"

#include "driver/driver.h"
#include "gpu/tiers/windows.h"

namespace oversub {
namespace {

std::optional<UnpagedMemory::Block> block_by_driver(std::uint64_t word) {
  const OwnCalls own;
  unsigned type = 0, managed = 0;
  Extent extent{};
  CUcontext context = nullptr;
  CUpointer_attribute attributes[] = {
      CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
      CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
      CU_POINTER_ATTRIBUTE_CONTEXT};
  void* answers[] = {&type, &managed, &extent.address, &extent.size, &context};
  const CUresult status =
      driver().cuPointerGetAttributes(std::size(attributes), attributes, answers, word);
  if (status != CUDA_SUCCESS || type == 0 || managed) return std::nullopt;
  // For mapped memory, the range above is the whole reservation.
  if (Extent mapped{}; driver().cuMemGetAddressRange(&mapped.address, &mapped.size, word) == 0) {
    extent = mapped;
  }
  if (!extent.contains(word)) return std::nullopt;
  return UnpagedMemory::Block{extent, type == CU_MEMORYTYPE_HOST, context};
}

}  // namespace

UnpagedMemory& UnpagedMemory::instance() {
  static UnpagedMemory& memory = *new UnpagedMemory;
  return memory;
}

// A stray word may point into a window, and a scan would fault if that went while it was read.
std::optional<UnpagedMemory::Block> UnpagedMemory::ask_driver(std::uint64_t word) {
  return Windows::instance().unless_inside(word, [&] { return block_by_driver(word); });
}

std::optional<UnpagedMemory::Block> UnpagedMemory::look_up(std::uint64_t word) {
  std::lock_guard lock(mutex_);
  const auto next = blocks_.upper_bound(word);
  if (next == blocks_.begin() || !std::prev(next)->second.extent.contains(word)) return {};
  return std::prev(next)->second;
}

std::optional<UnpagedMemory::Block> UnpagedMemory::look_up_or_ask(std::uint64_t word) {
  if (const auto known = look_up(word)) return known;
  // The driver does not answer while it remaps, and a loop passes the same stale words each step.
  const std::uint64_t allocations = allocations_;
  const std::uint64_t question = word ^ allocations * 0x9e3779b97f4a7c15;
  if (stale_words_.contains(question)) return std::nullopt;
  auto block = ask_driver(word);
  std::lock_guard lock(mutex_);
  if (!block) {
    if (allocations != allocations_) return std::nullopt;  // The answer may be out of date.
    // Small allocations share a granule, so a freed one says nothing of its neighbours.
    drivers_granules_.contains(word / kGranule) ? stale_words_.insert(question)
                                                : not_the_drivers_.insert(word / kGranule);
    return std::nullopt;
  }
  block->is_plain = plain_.contains(block->extent.address);
  drivers_granules_.insert(word / kGranule);
  return blocks_[block->extent.address] = *block;
}

std::vector<UnpagedMemory::Block> UnpagedMemory::all() {
  std::vector<Block> blocks;
  std::lock_guard lock(mutex_);
  blocks.reserve(blocks_.size());
  for (const auto& entry : blocks_) blocks.push_back(entry.second);
  return blocks;
}

void UnpagedMemory::note_allocation(Extent allocation, bool is_plain) {
  forget(allocation);
  std::lock_guard lock(mutex_);
  ++allocations_;
  if (is_plain) plain_.insert(allocation.address);
  drivers_granules_.insert(allocation.address / kGranule);
  const CUdeviceptr first = round_down(allocation.address, kGranule);
  for (CUdeviceptr each = first; each < allocation.end(); each += kGranule) {
    not_the_drivers_.erase(each / kGranule);
  }
}

void UnpagedMemory::add(const Block& block) {
  note_allocation(block.extent, false);
  std::lock_guard lock(mutex_);
  blocks_[block.extent.address] = block;
}

void UnpagedMemory::forget(Extent range) {
  std::lock_guard lock(mutex_);
  auto first = blocks_.lower_bound(range.address);
  if (first != blocks_.begin() && std::prev(first)->second.extent.overlaps(range)) --first;
  blocks_.erase(first, blocks_.lower_bound(range.end()));
  plain_.erase(plain_.lower_bound(range.address), plain_.lower_bound(range.end()));
}

void UnpagedMemory::remove(Extent range) {
  forget(range);
  std::lock_guard no_scan(frees_);
}

void UnpagedMemory::remove_all_of(CUcontext context) {
  std::scoped_lock lock(frees_, mutex_);
  std::erase_if(blocks_, [&](const auto& entry) { return entry.second.context == context; });
  plain_.clear();  // Some of it goes with the context.
}

}  // namespace oversub
