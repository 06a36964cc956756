#include "intercept/operands/operands.h"

#include <algorithm>

#include "base/key_cache.h"
#include "gpu/pager/unpaged_memory.h"
#include "gpu/pagers.h"
#include "intercept/operands/pinned_tables.h"
#include "intercept/operands/pointer_tables.h"
#include "intercept/operands/variable_stores.h"

namespace oversub {
namespace {

// Up to this size an allocation may be a pool's shared segment, and it costs little to page in.
constexpr Bytes kLargestAlwaysPaged = 20 * kMiB;
// What a plain kernel is taken to touch: a memory sector a thread, and its latency's worth of
// bytes.
constexpr Bytes kBytesPerThread = 32;
constexpr Bytes kBytesPerLaunch = 256 * kKiB;
// Adapters declare their operands from this size up.
constexpr Bytes kSmallestDeclared = 128 * kMiB;

std::optional<Place> place_of(CUdeviceptr address) {
  Place place{address};
  if (const Pager* pager = pagers().at(address)) {
    const auto whole = pager->table().extent_of(address);
    if (!whole) return std::nullopt;
    place.allocation = *whole;
    place.is_paged = true;
  } else if (const auto unpaged = UnpagedMemory::instance().find(address)) {
    place.allocation = unpaged->extent;
    place.is_pinned = unpaged->on_host;
  } else {
    return std::nullopt;
  }
  place.block = BuiltTables::instance().block_at(address, place.allocation);
  return place;
}

// May say so more than once.
bool is_first_meeting(const void* kernel, Extent block) {
  static constinit KeyCache<12> met;
  constexpr std::uint64_t kMixer = 0x9e3779b97f4a7c15;
  const std::uint64_t pair = (reinterpret_cast<std::uint64_t>(kernel) * kMixer ^ block.address);
  if (met.contains(pair)) return false;
  met.insert(pair);
  return true;
}

}  // namespace

void choose_uses(std::span<Operand> operands, const KernelTraits& kernel) {
  const Bytes touched = kBytesPerLaunch + kernel.threads * kBytesPerThread;
  for (Operand& operand : operands) {
    if (operand.use != Operand::Use::kDense || operand.extent.size <= kLargestAlwaysPaged) continue;
    if (kernel.plain && operand.extent.size > 8 * touched) {
      operand.touched = touched;
    } else if (kernel.single_pass) {
      operand.use = Operand::Use::kStreamed;
    }
  }
}

void Operands::begin(Pager& pager) {
  pager_ = &pager;
  launch_.reset();
  tables_version_.reset();
  words_.clear();
  copies_.clear();
  list_.clear();
  has_places_ = has_met_places_ = false;
}

void Operands::add_range(Extent range) {
  if (range.size > 0 && pagers().extent_of(range.address))
    list_.push_back(operand(range, Operand::Use::kDense));
}

Operand Operands::operand(Extent range, Operand::Use use) const {
  return {range, in_place_.contains(range.address) ? Operand::Use::kInPlace : use};
}

std::vector<Operand>& Operands::list() {
  if (launch_ && !tables_version_) {
    direct_words_ = words_.size();
    add_allocations(words_, Operand::Use::kDense, list_);
    choose_uses(list_, *launch_);
    PinnedTables::instance().follow(words_);
    VariableStores::instance().follow(*launch_, words_);
    follow_tables();
  }
  return list_;
}

void Operands::follow_tables() {
  tables_version_ = BuiltTables::instance().version();
  PointerTables::instance().follow(words_);
  add_allocations(std::span(words_).subspan(direct_words_), Operand::Use::kListed, list_);
  has_places_ = false;
}

const std::vector<Place>& Operands::places() {
  if (std::exchange(has_places_, true)) return places_;
  places_.clear();
  UnpagedMemory& unpaged = UnpagedMemory::instance();
  for (const std::uint64_t word : words_) {
    if (!pagers().at(word) && unpaged.rules_out(word)) continue;
    if (const auto place = place_of(word)) places_.push_back(*place);
  }
  for (const auto& [target, source] : copies_) {
    const auto to = place_of(target.address), from = place_of(source.address);
    if (to && from && !to->is_pinned && !from->is_pinned)
      places_.insert(places_.end(), {*to, *from});
  }
  const auto differs = [&](const Place& place) { return place.address != places_[0].address; };
  if (std::ranges::none_of(places_, differs)) return places_;
  // Reading all that each product and each element-wise pass writes would double their traffic, and
  // those are the same on every step of a loop. Other kernels scatter.
  const bool scatters = launch_ && launch_->plain && !launch_->single_pass;
  const bool again = std::exchange(has_met_places_, true);
  for (Place& place : places_)
    place.anywhere = scatters || again || is_first_meeting(kernel(), place.block);
  return places_;
}

void Operands::link_across_gpus() {
  const std::vector<Operand>& all = list();
  const auto is_elsewhere = [&](const Operand& operand) {
    return pagers().at(operand.extent.address) != pagers().at(all[0].extent.address);
  };
  if (!launch_ || std::ranges::none_of(all, is_elsewhere)) return;
  BuiltTables& tables = BuiltTables::instance();
  const std::uint64_t before = tables.version();
  const auto direct = std::span(words_).first(direct_words_);
  for (const std::uint64_t word : direct) {
    const auto holder = place_of(word);
    if (!holder || !holder->is_paged) continue;
    for (const std::uint64_t target : direct) {
      const auto whole = pagers().extent_of(target);
      if (whole && pagers().at(target) != pagers().at(word)) {
        tables.link(holder->block, whole->address);
      }
    }
  }
  if (tables.version() != before) follow_tables();
}

void Operands::copy_tables() const {
  if (copies_.empty() || BuiltTables::instance().empty()) return;
  for (const auto& [target, source] : copies_) {
    if (const auto to = place_of(target.address)) {
      BuiltTables::instance().copy(target, to->allocation, source.address);
    }
  }
}

void Operands::note_fast_use() const {
  UnpagedMemory& unpaged = UnpagedMemory::instance();
  const auto note = [&](std::uint64_t address) {
    const Pager* owner = pagers().at(address);
    if (!owner) return void(unpaged.find(address));
    // A block that its pool has declared dead is not so any more, if the call itself names it.
    if (owner == pager_ && pager_->table().is_pooled(address)) pager_->revive(address);
  };
  for (const std::uint64_t word : words_) note(word);
  for (const Operand& operand : list_) note(operand.extent.address);
  for (const CopyExtents& copy : copies_) note(copy.target.address);
}

void Operands::add_allocations(std::span<const std::uint64_t> words, Operand::Use use,
                               std::vector<Operand>& operands) const {
  Extent previous{};
  for (const std::uint64_t word : words) {
    if (previous.contains(word)) continue;
    const auto whole = pagers().extent_of(word);
    if (!whole || std::exchange(previous, *whole) == *whole) continue;
    const std::size_t before = operands.size();
    for (const Extent& range : declared_) {
      if (range.address - whole->address < whole->size) operands.push_back(operand(range, use));
    }
    if (operands.size() > before) continue;
    if (!is_bystander(*whole)) {
      operands.push_back(operand(*whole, use));
    } else if (whole->size <= pager_->operand_capacity()) {
      // It could be a plan's workspace, but one that large would not leave room for the arrays.
      const bool is_worth_loading = whole->size <= pager_->device_limit() / 3;
      operands.push_back({*whole, Operand::Use::kListed, is_worth_loading ? 0 : kKiB});
    }
  }
}

// Large, and neither an argument of the declared operation nor allocated by it. Most likely a
// struct's spare slot still holds its address.
bool Operands::is_bystander(Extent allocation) const {
  if (!declared_since_ || allocation.size < kSmallestDeclared) return false;
  Pager* owner = pagers().at(allocation.address);
  return owner && !owner->handed_out_after(allocation.address, *declared_since_);
}

void Operands::declare(std::vector<Extent> ranges, std::optional<std::uint64_t> since) {
  declared_ = std::move(ranges);
  if (!since || !declared_since_)
    declared_since_ = since;  // A nested operation is part of the outer.
}

}  // namespace oversub
