#include "hook/operands.h"

#include <algorithm>

#include "hook/pinned_tables.h"
#include "hook/pointer_tables.h"

namespace oversub {
namespace {

// Up to this size it costs little to page in all of an operand, whatever part is used.
constexpr Bytes kLargestAlwaysPaged = 32 * kMiB;
// What a small kernel is taken to touch: a cache line a thread, and its latency's worth of bytes.
constexpr Bytes kBytesPerThread = 64;
constexpr Bytes kBytesPerLaunch = 256 * kKiB;

}  // namespace

void Operands::begin(const Pager& pager) {
  pager_ = &pager;
  of_launch_ = false;
  words_.clear();
  list_.clear();
}

void Operands::add_range(Extent range) {
  if (range.size > 0 && pager_->table().extent_of(range.address)) list_.push_back({range});
}

void Operands::add_allocations(std::size_t first_word, std::size_t end_word, Operand::Use use) {
  Extent previous{};
  for (std::size_t index = first_word; index < end_word; ++index) {
    const auto whole = pager_->table().extent_of(words_[index]);
    if (!whole || std::exchange(previous, *whole) == *whole) continue;
    const std::size_t before = list_.size();
    for (const Extent& range : declared_) {
      if (range.address - whole->address < whole->size) list_.push_back({range, use});
    }
    if (list_.size() == before) list_.push_back({*whole, use});
  }
}

void Operands::add_launch(const KernelTraits& kernel) {
  of_launch_ = true;
  const std::size_t direct = words_.size();
  add_allocations(0, direct, Operand::Use::kDense);
  if (kernel.small) {
    for (Operand& operand : list_) {
      if (operand.extent.size <= kLargestAlwaysPaged) continue;
      operand.use = Operand::Use::kSparse;
      operand.touched = kBytesPerLaunch + kernel.threads * kBytesPerThread;
    }
  }
  PinnedTables::instance().follow(pager_->table(), words_);
  PointerTables::instance().follow(words_);
  add_allocations(direct, words_.size(), Operand::Use::kListed);
  update_holds(kernel.may_build_table);
}

// A kernel can store a pointer for a later one, and the hook cannot see it do so. So recent
// operands stay mapped: all of those that a likely builder named, and others, newest first, as far
// as that is cheap. Holding all would pin a whole loop's data.
void Operands::update_holds(bool firm) {
  ++launches_;
  const Bytes allowance = pager_->device_limit() / 16;
  std::erase_if(holds_,
                [&](const Hold& hold) { return launches_ - hold.named_in > kHeldLaunches; });
  std::array<Bytes, kHeldLaunches + 1> bytes_by_age{};
  for (const Hold& hold : holds_) {
    if (hold.extent.size <= allowance) bytes_by_age[launches_ - hold.named_in] += hold.extent.size;
  }
  std::uint64_t oldest = 1;
  for (Bytes total = bytes_by_age[1]; oldest < kHeldLaunches; ++oldest) {
    if ((total += bytes_by_age[oldest + 1]) > allowance) break;
  }

  merged_.clear();
  for (const Operand& operand : list_) {
    merged_.push_back({operand.extent, launches_, firm ? launches_ + kHeldLaunches : 0});
  }
  for (const Hold& hold : holds_) {
    const bool cheap = hold.extent.size <= allowance && launches_ - hold.named_in <= oldest;
    if (!cheap && launches_ > hold.firm_until) continue;
    list_.push_back({hold.extent, Operand::Use::kHeld});
    merged_.push_back(hold);
  }

  std::ranges::sort(merged_, {}, &Hold::extent);
  holds_.clear();
  for (const Hold& hold : merged_) {
    if (holds_.empty() || holds_.back().extent != hold.extent) {
      holds_.push_back(hold);
      continue;
    }
    holds_.back().named_in = std::max(holds_.back().named_in, hold.named_in);
    holds_.back().firm_until = std::max(holds_.back().firm_until, hold.firm_until);
  }
}

}  // namespace oversub
