#include "intercept/operands/pointer_tables.h"

#include <algorithm>
#include <cstring>

#include "gpu/pagers.h"

namespace oversub {
namespace {

bool cpu_can_read(CUdeviceptr address) {
  if (address == 0 || pagers().at(address)) return false;
  unsigned type = 0;
  // Pageable memory is unknown to the driver, which then gives an error.
  const CUresult status =
      driver().cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
  return status == CUDA_ERROR_INVALID_VALUE ||
         (status == CUDA_SUCCESS && type == CU_MEMORYTYPE_HOST);
}

}  // namespace

PointerTables& PointerTables::instance() {
  static PointerTables& tables = *new PointerTables;
  return tables;
}

void PointerTables::note_copy(Extent target, CUdeviceptr source, bool on_gpu) {
  constexpr Bytes kWord = sizeof(std::uint64_t);
  const bool scanned =
      !on_gpu && target.size >= kWord && target.size <= kLargestScanned && cpu_can_read(source);
  BuiltTables& built = BuiltTables::instance();
  if (target.address != source) built.overwrite(target);
  if (!scanned && empty()) return;

  Region copy{target.end()};
  std::lock_guard lock(mutex_);
  if (scanned) {
    for (Bytes offset = -target.address % kWord; offset + kWord <= target.size; offset += kWord) {
      std::uint64_t word;
      std::memcpy(&word, reinterpret_cast<const void*>(source + offset), kWord);
      if (pagers().extent_of(word) || region_at(word) ||
          (word >> 40 != 0 && word >> 47 == 0 && built.has_table_in({word, 1})))
        copy.pointers[target.address + offset] = word;
    }
  } else {
    const CUdeviceptr end = source + target.size;
    for (auto each = first_touching(source); each != regions_.end() && each->first < end; ++each) {
      for (const auto& [place, word] : each->second.pointers) {
        if (place >= source && place < end) copy.pointers[place - source + target.address] = word;
      }
    }
  }
  erase(target);
  if (!copy.pointers.empty()) insert(target, std::move(copy));
  changed(target);
}

void PointerTables::forget(Extent overwritten) {
  forget_uploads(overwritten);
  BuiltTables::instance().overwrite(overwritten);
}

void PointerTables::hand_out(Extent block) {
  forget_uploads(block);
  BuiltTables::instance().hand_out(block);
}

void PointerTables::release(Extent allocation) {
  forget_uploads(allocation);
  BuiltTables::instance().release(allocation);
}

void PointerTables::forget_uploads(Extent overwritten) {
  if (overwritten.address >= high_ || overwritten.end() <= low_) return;
  std::lock_guard lock(mutex_);
  erase(overwritten);
  changed(overwritten);
}

void PointerTables::add_variable(const void* module, Extent variable) {
  std::lock_guard lock(mutex_);
  variables_[variable.address] = {variable.size, module};
}

void PointerTables::forget_variables(const void* module) {
  std::lock_guard lock(mutex_);
  std::erase_if(variables_, [&](const auto& entry) {
    if (entry.second.module == module) erase({entry.first, entry.second.size});
    return entry.second.module == module;
  });
  changed({});
  read_variables();
}

void PointerTables::follow(std::vector<std::uint64_t>& words) {
  // Either kind may lead to the other.
  std::size_t known;
  do {
    follow_uploads(words);
    known = words.size();
    BuiltTables::instance().follow(words);
  } while (words.size() > known);
}

void PointerTables::follow_uploads(std::vector<std::uint64_t>& words) {
  const auto is_candidate = [&](std::uint64_t word) { return may_hold(word); };
  if (empty() || !(any_in_variables_ || std::ranges::any_of(words, is_candidate))) return;
  std::lock_guard lock(mutex_);
  words.insert(words.end(), in_variables_.begin(), in_variables_.end());
  ++walks_;
  for (std::size_t index = 0; index < words.size(); ++index) {
    Region* region = region_at(words[index]);
    if (!region || std::exchange(region->followed_in, walks_) == walks_) continue;
    for (const auto& entry : region->pointers) words.push_back(entry.second);
  }
}

PointerTables::Region* PointerTables::region_at(std::uint64_t address) {
  if (!may_hold(address)) return nullptr;
  const auto next = regions_.upper_bound(address);
  if (next == regions_.begin() || address >= std::prev(next)->second.end) return nullptr;
  return &std::prev(next)->second;
}

PointerTables::Regions::iterator PointerTables::first_touching(CUdeviceptr address) {
  auto region = regions_.upper_bound(address);
  if (region != regions_.begin() && std::prev(region)->second.end >= address) --region;
  return region;
}

void PointerTables::erase(Extent range) {
  auto region = first_touching(range.address);
  while (region != regions_.end() && region->first < range.end()) {
    auto& pointers = region->second.pointers;
    pointers.erase(pointers.lower_bound(range.address), pointers.lower_bound(range.end()));
    region = pointers.empty() ? regions_.erase(region) : std::next(region);
  }
}

// Neighbours are joined, because a table may be uploaded one entry at a time.
void PointerTables::insert(Extent range, Region region) {
  CUdeviceptr start = range.address;
  auto other = first_touching(start);
  while (other != regions_.end() && other->first <= region.end) {
    start = std::min(start, other->first);
    region.end = std::max(region.end, other->second.end);
    if (other->second.pointers.size() > region.pointers.size()) {
      region.pointers.swap(other->second.pointers);
    }
    region.pointers.merge(other->second.pointers);
    other = regions_.erase(other);
  }
  regions_.emplace(start, std::move(region));
}

void PointerTables::changed(Extent range) {
  low_ = regions_.empty() ? 0 : regions_.begin()->first;
  high_ = regions_.empty() ? 0 : regions_.rbegin()->second.end;
  const auto next = variables_.lower_bound(range.end());
  if (next == variables_.begin()) return;
  if (std::prev(next)->first + std::prev(next)->second.size > range.address) read_variables();
}

void PointerTables::read_variables() {
  in_variables_.clear();
  for (const auto& [address, variable] : variables_) {
    const CUdeviceptr end = address + variable.size;
    for (auto each = first_touching(address); each != regions_.end() && each->first < end; ++each) {
      for (const auto& entry : each->second.pointers) in_variables_.push_back(entry.second);
    }
  }
  std::ranges::sort(in_variables_);
  in_variables_.erase(std::ranges::unique(in_variables_).begin(), in_variables_.end());
  any_in_variables_ = !in_variables_.empty();
}

}  // namespace oversub
