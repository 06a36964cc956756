#include "observe/trace/holders.h"

#include <algorithm>
#include <bit>

namespace oversub::trace {

format::Holder Holders::totals_of(const Entry& entry) const {
  format::Holder totals = entry.totals;
  if (entry.noted_peak != levels_[totals.owner.memory].peak) {
    totals.bytes_at_peak = totals.bytes;
    totals.blocks_at_peak = totals.blocks;
  }
  return totals;
}

Holders::Entry& Holders::look_up(format::Owner owner, std::uint32_t line) {
  const auto key = [&] { return std::bit_cast<std::uint64_t>(owner); };
  // No entry is ever removed, so a block is freed from the entry that it was added to.
  auto found = entries_.find(key());
  if (found == entries_.end()) {
    if (entries_.size() >= capacity_ / 2) owner.site = line;
    if (entries_.size() >= capacity_ && !entries_.contains(key())) {
      owner.site = 0;
      has_overflowed_ = true;
    }
    found = entries_.try_emplace(key(), Entry{{owner}}).first;
  }
  return found->second;
}

Holders::Entry& Holders::entry_to_change(format::Owner owner, std::uint32_t line) {
  const auto key = std::bit_cast<std::uint64_t>(owner);
  auto& [recent_key, entry] = recent_[(owner.site * 2 + owner.pooled) % recent_.size()];
  if (!entry || recent_key != key) [[unlikely]] {
    entry = &look_up(owner, line);
    recent_key = key;
  }
  if (const Bytes peak = levels_[owner.memory].peak; entry->noted_peak != peak) {
    entry->totals = totals_of(*entry);
    entry->noted_peak = peak;
  }
  return *entry;
}

void Holders::add(format::Owner owner, std::uint32_t line, Bytes size,
                  std::optional<std::uint32_t> stands_for, std::uint64_t time) {
  const std::uint32_t blocks = stands_for.value_or(1);
  format::Holder& totals = entry_to_change(owner, line).totals;
  totals.bytes += size;
  totals.most = std::max(totals.most, totals.bytes);
  totals.total_bytes += size;
  totals.blocks += blocks;
  totals.total_blocks += blocks;
  if (stands_for) totals.sampled_bytes += size;

  Level& level = levels_[owner.memory];
  level.now += size;
  level.high = std::max(level.high, level.now);
  if (level.now <= level.peak) return;
  level.peak = level.now;
  level.peak_time = time;
}

void Holders::remove(format::Owner owner, std::uint32_t line, Bytes size,
                     std::optional<std::uint32_t> stands_for) {
  const std::uint32_t blocks = stands_for.value_or(1);
  format::Holder& totals = entry_to_change(owner, line).totals;
  // A block from before the trace began, or from before a fork.
  if (blocks > totals.blocks || size > totals.bytes) return;
  totals.bytes -= size;
  totals.blocks -= blocks;

  Level& level = levels_[owner.memory];
  level.now -= size;
  level.low = std::min(level.low, level.now);
}

void Holders::write_levels(Frame& frame, std::uint64_t time) const {
  for (std::size_t memory = 0; memory < levels_.size(); ++memory) {
    const Level& level = levels_[memory];
    if (level.peak == 0) continue;
    const format::Use use{memory, level.low, level.high, level.peak, level.peak_time};
    frame.add(format::kUse, time, format::bytes_of(use));
  }
}

void Holders::write_changes(Frame& frame, std::uint64_t time) {
  write_levels(frame, time);
  for (Level& level : levels_) level.low = level.high = level.now;
  changes_.clear();
  for (auto& [key, entry] : entries_) {
    if (entry.written == entry.totals.bytes) continue;
    entry.written = entry.totals.bytes;
    changes_.push_back({entry.totals.owner, entry.written});
  }
  if (!changes_.empty()) frame.add(format::kHeld, time, std::as_bytes(std::span(changes_)));
}

void Holders::write_totals(Frame& frame, std::uint64_t time) const {
  write_levels(frame, time);
  for (const auto& [key, entry] : entries_) {
    frame.add(format::kHolder, time, format::bytes_of(totals_of(entry)));
  }
}

}  // namespace oversub::trace
