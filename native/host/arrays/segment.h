#pragma once

#include <memory>

#include "host/arrays/advice.h"
#include "host/arrays/extent_store.h"
#include "host/threads/pause.h"

namespace oversub::host {

struct ReadAdvice {
  int pattern;  // For madvise.
  bool has_huge_pages;

  void give(char* start, Bytes size) const;
  bool operator==(const ReadAdvice&) const = default;
};

inline constexpr ReadAdvice kUsualReads{MADV_NORMAL, true};

// The unit that is written, dropped and read ahead. All use needs the lock of the arrays.
struct Segment {
  enum class Mode {
    kShared,     // a shared mapping of its extent, and nothing else
    kPrivate,    // may have pages of its own: since a fork, an mlock or an madvise
    kAnonymous,  // ordinary memory; its extent is still empty
    kPinned,     // private or anonymous for good, because a device uses its pages
  };

  char* address;
  std::shared_ptr<FileExtent> extent;
  Span span;
  Mode mode;
  // A move has begun, so its extent may hold anything.
  bool is_half_written = false;

  // What its mapping has been told. Nothing if that may differ from part to part.
  std::optional<ReadAdvice> read_advice = kUsualReads;

  // The evictor's notes from its last survey.
  Bytes cached = 0;
  // How much had come into the cache in all when it last grew.
  Bytes arrived_at = 0;
  bool written = false;
  bool read_ahead = false;
  // How much had been evicted in all when it last left the cache.
  std::optional<Bytes> evicted_at;
  Instant evicted_when{};
  // It has left the cache before, so a miss reads the disk.
  bool is_on_disk = false;
  bool came_straight_back = false;
  // In a region of small reads: what they have cost since it came, and whether that has earned it
  // huge ones.
  Bytes cost_of_misses = 0;
  bool is_read_whole = false;
  // It came with a pass over more than fits, and goes first.
  bool is_passing = false;
  // It came back soon after it came before.
  bool is_reused = false;
  // How many times in a row it has come back so soon that a larger window would have kept it.
  unsigned refaults = 0;
  // For a segment of a parent's file.
  enum class CountedBy { kThisProcess, kAnother } counted_by = CountedBy::kThisProcess;

  ArrayFile& file() const { return *extent->file(); }
  bool is_in_file() const { return mode == Mode::kShared || mode == Mode::kPrivate; }
  bool is_full() const { return cached >= span.size; }
  // With the gap after its extent, which read-ahead may have cached.
  Span cache_span() const;
  // Whether that part of its range is a mapping of its extent.
  bool is_behind(const Mapping& part) const;

  // They stay in the cache. Needs the page map and, unless the mapping is shared, a stopped world.
  void unmap_pages_of_file() const;

  // Makes what is shared in that range copy-on-write. False if the kernel refuses some of it.
  bool make_private(char* start, Bytes size, const Mappings&, const Advice&);
  // Puts fresh ordinary memory in that range, as far as it is in the file.
  bool make_zero(char* start, Bytes size, const Mappings&, const Advice&);

  // What `move_to_file` would free, if it went to its own extent, or to a new one. Nothing if it
  // cannot go there.
  std::optional<Bytes> movable_bytes(const Mappings&, bool to_own_extent) const;
  // Puts its bytes in a file, and maps that in their place; what is locked or cannot be read stays
  // as it is. False, with errno set and no byte changed, on failure. `target` is its own extent if
  // that is writable, or else a new one.
  bool move_to_file(const std::shared_ptr<FileExtent>& target, const Mappings&, const Advice&,
                    const StoppedWorld&);

 private:
  bool can_move(const Mapping& part) const;
  Span span_of(const Mapping& part, Span whole) const;
};

}  // namespace oversub::host
