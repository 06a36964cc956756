#pragma once

#include <algorithm>
#include <array>

#include "base/bytes.h"

// How much a page fault on an array's file reads, and which size suits a sample of accesses.
// Arithmetic only.
namespace oversub::host {

inline constexpr Bytes kPageSize = 4 * kKiB;
// The largest unit of the page cache, and of read-ahead.
inline constexpr Bytes kHugePage = 2 * kMiB;

// Linux offers no others. A cluster is the disk's own read-ahead, often 128 KiB.
enum class ReadSize { kPage, kCluster, kHuge };
inline constexpr std::array kReadSizes{ReadSize::kPage, ReadSize::kCluster, ReadSize::kHuge};

// Time is counted in the bytes that could be read meanwhile, in small pages. On solid-state disks
// the delay of one read is worth about this many.
inline constexpr Bytes kReadDelay = 96 * kKiB;

class ReadCosts {
 public:
  explicit ReadCosts(Bytes cluster) : bytes_{kPageSize, cluster, kHugePage} {}

  Bytes bytes(ReadSize size) const { return bytes_[static_cast<int>(size)]; }

  // Some disks are set to read so far ahead that a cluster is no use.
  ReadSize largest_small_size() const {
    const Bytes cluster = bytes(ReadSize::kCluster);
    return cluster > kPageSize && cluster <= kHugePage / 2 ? ReadSize::kCluster : ReadSize::kPage;
  }

  // Of reading that much, in pieces of that size. Huge pages spare most of the kernel's work.
  Bytes of(Bytes total, ReadSize size) const {
    const Bytes each = kReadDelay + (size == ReadSize::kHuge ? kHugePage * 2 / 5 : bytes(size));
    return static_cast<Bytes>(static_cast<double>(total) / bytes(size) * each);
  }

 private:
  std::array<Bytes, kReadSizes.size()> bytes_;
};

// What each size would have had to read, for the pages that a program touched and did not find.
class MissSample {
 public:
  explicit MissSample(const ReadCosts& costs) : costs_(costs) {}

  // What the page before a miss was.
  enum class After { kUntouched, kCached, kMiss };

  // In rising order of address. If all of the cache is in use, a read pushes out as much as it
  // brings, so it helps with its own run of pages and with no other.
  void add(std::uintptr_t address, After after, bool cache_is_in_use) {
    for (const ReadSize size : kReadSizes) {
      Tally& tally = tallies_[static_cast<int>(size)];
      const std::uintptr_t block = address / costs_.bytes(size);
      const bool is_apart = block > tally.last + 1 || (after != After::kMiss && cache_is_in_use);
      // A fault reads two huge pages, and only a pass has a use for the second.
      if (is_apart && size == ReadSize::kHuge && after == After::kUntouched) ++tally.reads;
      if (is_apart || block != tally.last) ++tally.reads;
      if (block != tally.last) ++tally.blocks;
      tally.last = block;
    }
  }

  bool is_empty() const { return tallies_.front().reads == 0; }

  // In whole blocks of that size.
  Bytes bytes_touched(ReadSize size) const {
    return tallies_[static_cast<int>(size)].blocks * costs_.bytes(size);
  }

  // All but single pages count `penalty` times.
  ReadSize cheapest(unsigned penalty) const {
    return *std::ranges::min_element(kReadSizes, {}, [&](ReadSize size) {
      if (size == ReadSize::kCluster && size != costs_.largest_small_size()) return ~Bytes{0};
      return (size == ReadSize::kPage ? 1 : penalty) *
             costs_.of(tallies_[static_cast<int>(size)].reads * costs_.bytes(size), size);
    });
  }

 private:
  struct Tally {
    std::uintptr_t last = 0;
    std::uint64_t reads = 0, blocks = 0;
  };

  ReadCosts costs_;
  std::array<Tally, kReadSizes.size()> tallies_{};
};

}  // namespace oversub::host
