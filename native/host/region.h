#pragma once

#include <memory>
#include <vector>

#include "host/array_file.h"
#include "host/pages.h"
#include "host/pause.h"

namespace oversub::host {

// The unit that is written, dropped and read ahead.
struct Segment {
  enum class Mode {
    kShared,     // a shared mapping of its extent
    kPrivate,    // a copy-on-write mapping of its extent, since a fork
    kAnonymous,  // ordinary memory; its extent is still empty
    kPinned,     // private or anonymous for good, because a device uses its pages
  };

  char* address;
  std::shared_ptr<Extent> extent;
  Span span;
  Mode mode;

  // The evictor's notes from its last survey.
  Bytes cached = 0;
  std::uint64_t grew_at = 0;
  bool written = false;
  bool read_ahead = false;

  ArrayFile& file() const { return *extent->file(); }
  // With the gap after its extent, which read-ahead may have cached.
  Span cache_span() const;

  // Puts its bytes in a file, and maps that in their place. False, with errno set and nothing
  // changed, on failure. `target` is its own extent if that is writable, or else a new one.
  bool move_to_file(const std::shared_ptr<Extent>& target, const StoppedWorld&);
};

// A range of addresses with disk space behind it. All use needs the lock of the arrays.
class Region {
 public:
  // Each returns null on failure, with errno set.
  static std::shared_ptr<Region> create(ExtentStore&, Bytes size, Bytes alignment, Bytes segment);
  // Takes over whole pages in the middle of one of the allocator's blocks. Nothing moves yet.
  static std::shared_ptr<Region> adopt(ExtentStore&, char* start, Bytes size, Bytes segment);

  // Moves to a larger range without copying. False, and nothing changes, if it cannot.
  bool grow(ExtentStore&, Bytes size, Bytes segment);

  // Unmaps it or, if it was adopted, makes it ordinary memory again. The evictor may still hold the
  // object, and finds no segments in it.
  void release();

  bool pin(const char* start, Bytes size);

  // Makes it copy-on-write, so that parent and child do not see each other's writes.
  void prepare_fork();
  // Closes what could not be made so. Returns whether there was any.
  bool close_shared_in_child();

  char* start() const { return start_; }
  Bytes size() const { return size_; }
  bool is_adopted() const { return adopted_; }
  bool overlaps(const char* start, Bytes size) const {
    return start < start_ + size_ && start_ < start + size;
  }

  std::vector<Segment> segments;
  // Where a sequential pass is likely to go on.
  std::weak_ptr<Region> successor;

 private:
  void add_segments(const std::shared_ptr<Extent>&, Bytes segment, Segment::Mode);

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
  bool operator==(const SegmentRef&) const = default;
};

}  // namespace oversub::host
