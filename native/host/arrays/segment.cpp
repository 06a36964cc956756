#include "host/arrays/segment.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "host/arrays/pages.h"
#include "host/watchdog/ending.h"

namespace oversub::host {
namespace {

// A failed MAP_FIXED may or may not have removed what was there.
bool is_still_mapped(const Mapping& part) { return msync(part.start, part.size, MS_ASYNC) == 0; }

bool is_zero(const char* page) {
  return page[0] == 0 && std::memcmp(page, page + 1, getpagesize() - 1) == 0;
}

// For a place that was never written, and so reads as zeros. Long runs of them are left out.
bool write_but_for_zeros(const ArrayFile& file, const char* bytes, Span place) {
  constexpr Bytes kShortestGap = 64 * kKiB;
  const Bytes page = getpagesize();
  if (page_map::own_bytes(bytes, place.size) == 0) return true;
  Bytes first = 0, end = 0;
  const auto flush = [&] { return file.write(bytes + first, {place.offset + first, end - first}); };
  for (Bytes at = 0; at < place.size; at += page) {
    if (is_zero(bytes + at)) continue;
    if (at - end >= kShortestGap) {
      if (!flush()) return false;
      first = at;
    }
    end = at + page;
  }
  return flush();
}

}  // namespace

// Linux reads huge pages wherever it may map them, whatever the pattern.
void ReadAdvice::give(char* start, Bytes size) const {
  madvise(start, size, pattern);
  madvise(start, size, has_huge_pages && size >= kHugePage ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

Span Segment::cache_span() const {
  const Bytes end = span.offset + span.size;
  if (end < extent->span().offset + extent->span().size) return span;
  return {span.offset, round_up(end, kHugePage) + kHugePage - span.offset};
}

Span Segment::span_of(const Mapping& part, Span whole) const {
  return {whole.offset + (part.start - address), part.size};
}

bool Segment::is_behind(const Mapping& part) const {
  return file().is_behind(part) && part.offset == span_of(part, span).offset;
}

void Segment::unmap_pages_of_file() const { page_map::unmap_pages_of_files(address, span.size); }

// Atomic for other threads: earlier writes are in the file, and later ones are copied on write.
bool Segment::make_private(char* start, Bytes size, const Mappings& mappings,
                           const Advice& advice) {
  bool all = mappings.is_complete();
  char* first = std::max(start, address);
  const Bytes length = std::min(start + size, address + span.size) - first;
  mappings.for_each_in(first, length, [&](const Mapping& part) {
    if (!part.is_shared || !is_behind(part)) return;
    const auto map = [&](int sharing) {
      return file().map(part.start, span_of(part, span), sharing, part.protection);
    };
    if (map(MAP_PRIVATE)) {
      if (mode == Mode::kShared) mode = Mode::kPrivate;
    } else {
      all = false;
      if (!is_still_mapped(part) && !map(MAP_SHARED)) {
        end_with_data_lost("the kernel refused to map it");
      }
    }
    advice.give_again(part.start, part.size);
    // The plan may have no room for huge reads.
    if (read_advice && read_advice != kUsualReads) read_advice->give(part.start, part.size);
  });
  return all;
}

bool Segment::make_zero(char* start, Bytes size, const Mappings& mappings, const Advice& advice) {
  bool all = mappings.is_complete();
  char* first = std::max(start, address);
  const Bytes length = std::min(start + size, address + span.size) - first;
  mappings.for_each_in(first, length, [&](const Mapping& part) {
    if (!is_behind(part)) return;
    const bool was_locked = has_locked_page(part.start, part.size);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    all &= mmap(part.start, part.size, part.protection, flags | (was_locked ? MAP_LOCKED : 0), -1,
                0) != MAP_FAILED;
    advice.give_again(part.start, part.size);
    if (mode == Mode::kShared) mode = Mode::kPrivate;
  });
  return all;
}

bool Segment::can_move(const Mapping& part) const {
  return (part.kind == Mapping::Kind::kAnonymous || is_behind(part)) && !part.is_shared &&
         (part.protection & PROT_READ) && !has_locked_page(part.start, part.size);
}

std::optional<Bytes> Segment::movable_bytes(const Mappings& mappings, bool to_own_extent) const {
  if (mode != Mode::kPrivate && mode != Mode::kAnonymous) return std::nullopt;
  Bytes movable = 0;
  bool needs_own_extent = false;
  mappings.for_each_in(address, span.size, [&](const Mapping& part) {
    if (can_move(part)) {
      movable += page_map::own_bytes(part.start, part.size);
    } else if (is_behind(part)) {
      needs_own_extent |=
          !page_map::is_open() || page_map::own_bytes(part.start, part.size) < part.size;
    }
  });
  return needs_own_extent && !to_own_extent ? std::nullopt : std::optional(movable);
}

bool Segment::move_to_file(const std::shared_ptr<FileExtent>& target, const Mappings& mappings,
                           const Advice& advice, const StoppedWorld&) {
  const bool is_own = target == extent;
  if (!movable_bytes(mappings, is_own)) return true;
  const Span place = is_own ? span : target->span();
  const ArrayFile& to = *target->file();

  bool copied = true;
  mappings.for_each_in(address, span.size, [&](const Mapping& part) {
    if (!copied || !can_move(part)) return;
    copied = mode == Mode::kAnonymous && !is_half_written
                 ? write_but_for_zeros(to, part.start, span_of(part, place))
                 : to.write(part.start, span_of(part, place));
  });
  is_half_written = true;
  if (!copied) return false;

  Bytes shared = 0;
  bool mapped = true;
  mappings.for_each_in(address, span.size, [&](const Mapping& part) {
    if (part.is_shared && is_behind(part)) shared += part.size;
    if (!mapped || !can_move(part)) return;
    if (!(mapped = to.map(part.start, span_of(part, place), MAP_SHARED, part.protection))) {
      const int error = errno;
      if (!is_still_mapped(part)) end_with_data_lost("the kernel refused to map it");
      errno = error;
      return;
    }
    // Under mlockall, Linux locks each new mapping.
    munlock(part.start, part.size);
    advice.give_again(part.start, part.size);
    shared += part.size;
  });
  if (shared == 0) return mapped;
  read_advice.reset();
  if (!is_own) file().stop_counting(span);
  if (!is_own && !mapped) extent->keep_for_good();
  extent = target;
  span = place;
  mode = shared == span.size ? Mode::kShared : Mode::kPrivate;
  cached = 0;
  counted_by = CountedBy::kThisProcess;
  return mapped;
}

}  // namespace oversub::host
