#include "host/region.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "host/ending.h"

namespace oversub::host {
namespace {

using Mode = Segment::Mode;

char* reserve_addresses(Bytes size, Bytes alignment) {
  void* mapping = mmap(nullptr, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const auto at = reinterpret_cast<uintptr_t>(mapping);
  const Bytes before = round_up(at, alignment) - at;
  char* start = static_cast<char*>(mapping) + before;
  if (before) munmap(mapping, before);
  munmap(start + size, alignment - before);
  return start;
}

// A failed MAP_FIXED may or may not have removed what was there.
bool is_still_mapped(const Segment& segment) {
  return msync(segment.address, segment.span.size, MS_ASYNC) == 0;
}

// Atomic for other threads: earlier writes are in the file, and later ones are copied on write.
bool make_private(Segment& segment) {
  if (segment.file().map(segment.address, segment.span, MAP_PRIVATE)) {
    segment.mode = Mode::kPrivate;
    return true;
  }
  if (!is_still_mapped(segment) && !segment.file().map(segment.address, segment.span, MAP_SHARED)) {
    end_with_data_lost("the kernel refused to map it");
  }
  return false;
}

}  // namespace

Span Segment::cache_span() const {
  const Bytes end = span.offset + span.size;
  if (end < extent->span().offset + extent->span().size) return span;
  return {span.offset, round_up(end, kHugePage) + kHugePage - span.offset};
}

bool Segment::move_to_file(const std::shared_ptr<Extent>& target, const StoppedWorld&) {
  const Span place = target == extent ? span : target->span();
  if (!target->file()->write(address, place)) return false;
  if (!target->file()->map(address, place, MAP_SHARED)) {
    const int error = errno;
    if (!is_still_mapped(*this)) end_with_data_lost("the kernel refused to map it");
    errno = error;
    return false;
  }
  extent = target;
  span = place;
  mode = Mode::kShared;
  cached = 0;
  return true;
}

std::shared_ptr<Region> Region::create(ExtentStore& store, Bytes size, Bytes alignment,
                                       Bytes segment) {
  size = round_up(size, kHugePage);
  auto region = std::make_shared<Region>();
  const auto extent = store.reserve(size);
  if (!extent) return nullptr;
  region->segments.reserve(size / segment + 1);
  region->start_ = reserve_addresses(size, std::max(alignment, kHugePage));
  if (!region->start_) return nullptr;
  region->add_segments(extent, segment, Mode::kShared);
  if (extent->file()->map(region->start_, extent->span(), MAP_SHARED)) return region;
  region->release();
  errno = ENOMEM;
  return nullptr;
}

std::shared_ptr<Region> Region::adopt(ExtentStore& store, char* start, Bytes size, Bytes segment) {
  const auto extent = store.reserve(size);
  if (!extent) return nullptr;
  auto region = std::make_shared<Region>();
  region->start_ = start;
  region->adopted_ = true;
  region->add_segments(extent, segment, Mode::kAnonymous);
  return region;
}

void Region::add_segments(const std::shared_ptr<Extent>& extent, Bytes segment, Mode mode) {
  const Span whole = extent->span();
  for (Bytes at = 0; at < whole.size; at += segment) {
    const Span span{whole.offset + at, std::min(segment, whole.size - at)};
    segments.push_back({start_ + size_ + at, extent, span, mode});
  }
  size_ += whole.size;
}

bool Region::grow(ExtentStore& store, Bytes size, Bytes segment) {
  size = round_up(size, kHugePage);
  const auto is_shared = [](const Segment& each) { return each.mode == Mode::kShared; };
  if (adopted_ || !std::ranges::all_of(segments, is_shared)) return false;
  const auto extent = store.reserve(size - size_);
  if (!extent) return false;
  segments.reserve(segments.size() + (size - size_) / segment + 1);
  char* start = reserve_addresses(size, kHugePage);
  if (!start) return false;
  const auto remap = [&](const Segment& each) {
    return each.file().map(start + (each.address - start_), each.span, MAP_SHARED);
  };
  if (!std::ranges::all_of(segments, remap) ||
      !extent->file()->map(start + size_, extent->span(), MAP_SHARED)) {
    munmap(start, size);
    return false;
  }
  munmap(start_, size_);
  for (Segment& each : segments) each.address = start + (each.address - start_);
  start_ = start;
  add_segments(extent, segment, Mode::kShared);
  return true;
}

void Region::release() {
  if (!adopted_) {
    munmap(start_, size_);
  } else if (mmap(start_, size_, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) == MAP_FAILED) {
    end_with_data_lost("the kernel refused to map ordinary memory in its place");
  }
  segments.clear();
}

bool Region::pin(const char* start, Bytes size) {
  for (Segment& segment : segments) {
    if (segment.address >= start + size || segment.address + segment.span.size <= start) continue;
    // The kernel lets no device keep writable pages of a file; from a private mapping it copies.
    if (segment.mode == Mode::kShared && !make_private(segment)) return false;
    segment.mode = Mode::kPinned;
  }
  return true;
}

void Region::prepare_fork() {
  for (Segment& segment : segments) {
    segment.extent->lend();
    if (segment.mode == Mode::kShared) make_private(segment);
  }
}

bool Region::close_shared_in_child() {
  bool any = false;
  for (Segment& segment : segments) {
    if (segment.mode != Mode::kShared) continue;
    mprotect(segment.address, segment.span.size, PROT_NONE);
    segment.mode = Mode::kPinned;
    any = true;
  }
  return any;
}

}  // namespace oversub::host
