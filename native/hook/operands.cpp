#include "hook/operands.h"

#include <algorithm>

#include "hook/pagers.h"
#include "hook/pinned_tables.h"
#include "hook/pointer_tables.h"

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

}  // namespace

void choose_uses(std::span<Operand> operands, const KernelTraits& kernel) {
  const Bytes touched = kBytesPerLaunch + kernel.threads * kBytesPerThread;
  for (Operand& operand : operands) {
    if (operand.use != Operand::Use::kDense || operand.extent.size <= kLargestAlwaysPaged) continue;
    if (kernel.plain && operand.extent.size > 8 * touched) {
      operand.use = Operand::Use::kSparse;
      operand.touched = touched;
    } else if (kernel.single_pass) {
      operand.use = Operand::Use::kStreamed;
    }
  }
}

void Operands::begin(Pager& pager) {
  if (&pager != pager_) [[unlikely]]
    change_gpu(pager);
  launch_.reset();
  resolved_ = false;
  words_.clear();
  list_.clear();
}

void Operands::change_gpu(Pager& pager) {
  pager_ = &pager;
  if (pager.gpu().device() == device_) return;
  std::swap(holds_, holds_elsewhere_[device_]);
  device_ = pager.gpu().device();
  std::swap(holds_, holds_elsewhere_[device_]);
}

void Operands::add_range(Extent range) {
  if (range.size > 0 && pagers().extent_of(range.address)) list_.push_back({range});
}

const std::vector<Operand>& Operands::list() {
  if (launch_ && !std::exchange(resolved_, true)) {
    catch_up();
    resolve(words_, *launch_, list_);
  }
  return list_;
}

void Operands::revive_pooled_blocks() const {
  const auto revive = [&](std::uint64_t address) {
    if (pager_->table().is_pooled(address)) pager_->revive(address);
  };
  for (const std::uint64_t word : words_) revive(word);
  for (const Operand& operand : list_) revive(operand.extent.address);
}

void Operands::put_off() {
  if (!launch_ || resolved_) return;
  Launch& slot = put_off_[put_off_count_++ % put_off_.size()];
  slot.words.swap(words_);
  slot.kernel = *launch_;
}

void Operands::catch_up() {
  const std::uint64_t count = std::exchange(put_off_count_, 0);
  if (count >= put_off_.size()) holds_.clear();
  for (std::uint64_t index = excess(count, put_off_.size()); index < count; ++index) {
    Launch& launch = put_off_[index % put_off_.size()];
    std::vector<Operand> operands;
    resolve(launch.words, launch.kernel, operands);
  }
}

void Operands::resolve(std::vector<std::uint64_t>& words, const KernelTraits& kernel,
                       std::vector<Operand>& operands) {
  const std::size_t direct = words.size();
  add_allocations(words, Operand::Use::kDense, operands);
  choose_uses(operands, kernel);
  PinnedTables::instance().follow(words);
  PointerTables::instance().follow(words);
  add_allocations(std::span(words).subspan(direct), Operand::Use::kListed, operands);
  holds_.apply(operands, kernel.may_build_table, pager_->device_limit() / 16);
}

void Operands::add_allocations(std::span<const std::uint64_t> words, Operand::Use use,
                               std::vector<Operand>& operands) const {
  Extent previous{};
  for (const std::uint64_t word : words) {
    const auto whole = pagers().extent_of(word);
    if (!whole || std::exchange(previous, *whole) == *whole) continue;
    const std::size_t before = operands.size();
    for (const Extent& range : declared_) {
      if (range.address - whole->address < whole->size) operands.push_back({range, use});
    }
    if (operands.size() > before) continue;
    if (!is_bystander(*whole)) {
      operands.push_back({*whole, use});
    } else if (whole->size <= pager_->operand_capacity()) {
      operands.push_back({*whole, Operand::Use::kListed});  // It could be a plan's workspace.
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
