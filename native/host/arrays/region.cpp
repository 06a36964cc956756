#include "host/arrays/region.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "host/watchdog/ending.h"

namespace oversub::host {
namespace {

using Mode = Segment::Mode;

void release_addresses(char* start, Bytes size) {
  munmap(start - getpagesize(), size + getpagesize());
}

// With a page for the header before them.
char* reserve_addresses(Bytes size, Bytes alignment) {
  if (locks_new_mappings()) return errno = Region::kAllIsLocked, nullptr;
  const Bytes page = getpagesize();
  void* mapping = mmap(nullptr, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const auto at = reinterpret_cast<uintptr_t>(mapping);
  const Bytes before = round_up(at + page, alignment) - at;
  char* start = static_cast<char*>(mapping) + before;
  if (before > page) munmap(mapping, before - page);
  if (before < alignment) munmap(start + size, alignment - before);
  if (mprotect(start - page, page, PROT_READ | PROT_WRITE) != 0) {
    release_addresses(start, size);
    return nullptr;
  }
  write_malloc_header(start, size);
  return start;
}

}  // namespace

void write_malloc_header(char* block, Bytes size) {
  constexpr Bytes kHeader = 2 * sizeof(Bytes), kIsMapped = 2;
  reinterpret_cast<Bytes*>(block)[-2] = getpagesize() - kHeader;
  reinterpret_cast<Bytes*>(block)[-1] = (size + kHeader) | kIsMapped;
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
  region->add_segments(extent, 0, segment, Mode::kShared);
  if (extent->file()->map(region->start_, extent->span(), MAP_SHARED)) return region;
  region->release();
  errno = ENOMEM;
  return nullptr;
}

std::shared_ptr<Region> Region::adopt(ExtentStore& store, char* start, Bytes size, Bytes segment) {
  // A huge page can be mapped only where the address and the offset are both aligned.
  const Bytes skipped = size >= 16 * kHugePage ? reinterpret_cast<uintptr_t>(start) % kHugePage : 0;
  const auto extent = store.reserve(skipped + size);
  if (!extent) return nullptr;
  auto region = std::make_shared<Region>();
  region->start_ = start;
  region->adopted_ = true;
  region->add_segments(extent, skipped, segment, Mode::kAnonymous);
  return region;
}

void Region::add_segments(const std::shared_ptr<FileExtent>& extent, Bytes skipped, Bytes segment,
                          Mode mode) {
  const Span whole = extent->span();
  for (Bytes at = skipped; at < whole.size;) {
    const Bytes size = std::min(round_down(at, segment) + segment, whole.size) - at;
    segments.push_back({start_ + size_, extent, {whole.offset + at, size}, mode});
    size_ += size;
    at += size;
  }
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
    release_addresses(start, size);
    return false;
  }
  release_addresses(start_, size_);
  for (Segment& each : segments) {
    each.address = start + (each.address - start_);
    each.read_advice.reset();
  }
  start_ = start;
  add_segments(extent, 0, segment, Mode::kShared);
  return true;
}

void Region::release() {
  if (!adopted_) {
    release_addresses(start_, size_);
  } else if (mmap(start_, size_, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) == MAP_FAILED) {
    end_with_data_lost("the kernel refused to map ordinary memory in its place");
  }
  segments.clear();
}

bool Region::is_gone(const Mappings& mappings) const {
  const auto is_shared = [](const Segment& each) { return each.mode == Mode::kShared; };
  const bool has_shared = std::ranges::any_of(segments, is_shared);
  bool is_there = !mappings.is_complete();
  for (const Segment& segment : segments) {
    mappings.for_each_in(segment.address, segment.span.size, [&](const Mapping& part) {
      const bool may_be_ours = part.kind == Mapping::Kind::kAnonymous && !has_shared;
      is_there |= may_be_ours || segment.is_behind(part);
    });
  }
  return !is_there;
}

bool Region::advise_reads(bool those_of_huge_pages) {
  const auto advice_for = [&](const Segment& each) {
    if (read_size == ReadSize::kHuge) return kUsualReads;
    const bool reads_around = read_size == ReadSize::kCluster && !each.is_read_whole;
    return ReadAdvice{reads_around ? MADV_NORMAL : MADV_RANDOM, each.is_read_whole};
  };
  const auto is_due = [&](const Segment& each) {
    return each.is_in_file() && reads_huge_pages(each) == those_of_huge_pages &&
           each.read_advice != advice_for(each);
  };
  bool any = false;
  for (auto first = segments.begin();
       (first = std::find_if(first, segments.end(), is_due)) != segments.end(); any = true) {
    const ReadAdvice advice = advice_for(*first);
    char* start = first->address;
    Bytes size = 0;
    for (; first != segments.end() && is_due(*first); ++first) {
      size += first->span.size;
      first->read_advice = advice;
    }
    advice.give(start, size);
  }
  return any;
}

std::span<Segment> Region::segments_in(const char* start, Bytes size) {
  const auto end_of = [](const Segment& each) -> const char* {
    return each.address + each.span.size;
  };
  const auto start_of = [](const Segment& each) -> const char* { return each.address; };
  const auto first = std::ranges::upper_bound(segments, start, {}, end_of);
  return {first, std::ranges::lower_bound(first, segments.end(), start + size, {}, start_of)};
}

}  // namespace oversub::host
