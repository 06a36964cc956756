#pragma once

#include <memory>
#include <span>
#include <vector>

#include "host/arrays/segment.h"

namespace oversub::host {

// Writes, in the page before `block`, what glibc keeps before a block that it has mapped by itself.
// Its own `free` can then unmap the block, if the program should call that behind our back.
void write_malloc_header(char* block, Bytes size);

// A range of addresses with disk space behind it. All use needs the lock of the arrays.
class Region {
 public:
  // An errno that no disk gives: mlockall would hold a new mapping in RAM.
  static constexpr int kAllIsLocked = ENOLCK;

  // Each returns null on failure, with errno set.
  static std::shared_ptr<Region> create(ExtentStore&, Bytes size, Bytes alignment, Bytes segment);
  // Takes over whole pages in the middle of one of the allocator's blocks. Nothing moves yet.
  static std::shared_ptr<Region> adopt(ExtentStore&, char* start, Bytes size, Bytes segment);

  // Moves to a larger range without copying. False, and nothing changes, if it cannot.
  bool grow(ExtentStore&, Bytes size, Bytes segment);

  // Unmaps it or, if it was adopted, makes it ordinary memory again. The evictor may still hold the
  // object, and finds no segments in it.
  void release();

  // Whether the program has unmapped it, or has freed it by a route that we do not see.
  bool is_gone(const Mappings&) const;

  bool reads_huge_pages(const Segment& each) const {
    return read_size == ReadSize::kHuge || each.is_read_whole;
  }
  // Tells those mappings that are to read huge pages, or else the others, how to read. Returns
  // whether any had to be told.
  bool advise_reads(bool those_of_huge_pages);

  std::span<Segment> segments_in(const char* start, Bytes size);

  char* start() const { return start_; }
  Bytes size() const { return size_; }
  bool is_adopted() const { return adopted_; }

  std::vector<Segment> segments;
  // Where a sequential pass is likely to go on, each way.
  std::weak_ptr<Region> successor, predecessor;
  // It was adopted from a block of calloc's, and no part of it has been seen filled.
  bool is_sparse = false;

  // The evictor's notes.
  Bytes quick_to_come = 0;
  ReadSize read_size = ReadSize::kHuge;
  bool is_random = false;            // by the last sample of its misses
  unsigned samples_like_a_pass = 0;  // in a row
  bool is_on_trial = false;
  // Its last miss in small reads: the time, and how much had come into the cache by then.
  Instant missed_at{};
  Bytes missed_after = 0;

 private:
  void add_segments(const std::shared_ptr<FileExtent>&, Bytes skipped, Bytes segment,
                    Segment::Mode);

  char* start_ = nullptr;
  Bytes size_ = 0;
  bool adopted_ = false;
};

// Outlives its region safely.
struct SegmentRef {
  std::shared_ptr<Region> region;
  std::size_t index = 0;

  Segment* get() const {
    return region && index < region->segments.size() ? &region->segments[index] : nullptr;
  }
  SegmentRef next() const {
    if (!region || index + 1 < region->segments.size()) return {region, index + 1};
    return {region->successor.lock(), 0};
  }
  SegmentRef previous() const {
    if (!region || index > 0) return {region, index - 1};
    const auto before = region->predecessor.lock();
    return {before, before ? before->segments.size() - 1 : 0};
  }
  bool operator==(const SegmentRef&) const = default;
};

}  // namespace oversub::host
