#include "host/arrays/file_window.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include "host/arrays/arrays.h"
#include "host/arrays/disk_traffic.h"
#include "host/arrays/evictor.h"
#include "host/arrays/pages.h"
#include "host/arrays/read_ahead.h"

namespace oversub::host {
namespace {

using Mode = Segment::Mode;
using CountedBy = Segment::CountedBy;

// Linux 5.4.
constexpr int kPageOut = 21;

// The surveys in between trust that a full segment stays full, and sample an empty one.
constexpr std::uint64_t kThoroughEvery = 16;

// Most of a large array is not cached, so ask about this many segments at once.
constexpr std::size_t kRun = 16;

// A segment that is missed so soon was in use as it went.
constexpr Duration kStraightBack = 20ms;

// What the disk is to work on once the lock is released.
struct Target {
  std::shared_ptr<ArrayFile> file;
  Span span;
};

std::optional<Target> target_of(const SegmentRef& ref) {
  const Arrays::Lock lock;
  const Segment* segment = ref.get();
  if (!segment) return std::nullopt;
  return Target{segment->extent->file(), segment->cache_span()};
}

Bytes count_cached(const Segment& segment, bool thorough) {
  if (!segment.is_in_file()) return 0;
  // The cache is another's affair, unless this process uses it.
  if (segment.counted_by == CountedBy::kAnother && !segment.read_ahead &&
      !page_map::has_any_page(segment.address, segment.span.size)) {
    return 0;
  }
  if (!thorough && segment.is_full()) return segment.cached;
  if (const auto cached = segment.file().cached(segment.cache_span())) return *cached;
  bool any = thorough || segment.cached > 0;
  for (Bytes at = 0; !any && at < segment.span.size; at += kHugePage) {
    any = resident_bytes(segment.address + at, getpagesize()) > 0;
  }
  return any ? resident_bytes(segment.address, segment.span.size) : 0;
}

Bytes size_elsewhere(const Segment& segment) {
  return segment.counted_by == CountedBy::kAnother ? segment.span.size : 0;
}

std::span<const Segment> run_from(const SegmentRef& first, std::size_t at_most) {
  const auto rest = std::span(first.region->segments).subspan(first.index);
  return rest.first(std::min(at_most, rest.size()));
}

bool is_still_empty(const SegmentRef& first, std::size_t at_most) {
  const auto run = run_from(first, at_most);
  const auto was_empty = [&](const Segment& segment) {
    return segment.cached == 0 && segment.extent == run.front().extent;
  };
  if (!std::ranges::all_of(run, was_empty)) return false;
  const Bytes start = run.front().span.offset;
  const Span last = run.back().cache_span();
  return run.front().file().cached({start, last.offset + last.size - start}) == Bytes{0};
}

// The parent may have let the segment go, or have ended. If two take it up at once, one gives way.
void settle_who_counts(Segment& segment) {
  const auto other = segment.file().other_that_counts(segment.span);
  const bool is_ours = segment.counted_by == CountedBy::kThisProcess;
  if (!other && !is_ours) {
    segment.file().start_counting(segment.span);
    segment.counted_by = CountedBy::kThisProcess;
  } else if (other && is_ours && *other < getpid()) {
    segment.file().stop_counting(segment.span);
    segment.counted_by = CountedBy::kAnother;
  }
}

void for_each_stretch(const Segment& segment, FunctionRef<void(char*, Bytes)> visit) {
  page_map::for_each_stretch_of_file(segment.address, segment.span.size, visit);
}

// MADV_DONTNEED would throw away any page that is not the file's. The program may have written to a
// private mapping, or have put memory of its own in the place of a shared one. False if what is
// left needs the world stopped.
bool try_to_unmap(const Segment& segment) {
  if (!page_map::is_open()) {
    madvise(segment.address, segment.span.size,
            segment.mode == Mode::kShared ? MADV_DONTNEED : kPageOut);
    return true;
  }
  if (segment.mode == Mode::kShared) return segment.unmap_pages_of_file(), true;
  bool any = false, any_left = false;
  for_each_stretch(segment,
                   [&](char* start, Bytes size) { any = true, madvise(start, size, kPageOut); });
  // That spares pages which another process maps too, and huge ones that are mapped in part.
  if (any) for_each_stretch(segment, [&](char*, Bytes) { any_left = true; });
  return !any_left;
}

// A pass has just filled one segment after another, by its own faults.
void find_passes(std::span<const Arrival> arrivals, Bytes budget) {
  for (const Arrival& arrival : arrivals) {
    const SegmentRef& ref = arrival.segment;
    if (ref.get()->read_ahead || ref.region->read_size != ReadSize::kHuge) continue;
    for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
      const SegmentRef next = step(ref, direction);
      const SegmentRef last = direction == Direction::kForward ? ref.previous() : ref.next();
      const Segment *ahead = next.get(),
                    *behind = last.region == ref.region && last.get() ? last.get() : ref.get();
      // Few passes go backward, so those must be seen to have come from somewhere.
      if (direction == Direction::kBackward &&
          (behind == ref.get() || behind->arrived_at + budget < ref.get()->arrived_at))
        continue;
      if (behind->is_full() && ahead && !ahead->is_full() && ahead->mode != Mode::kAnonymous) {
        read_ahead_from(next, direction, budget);
      }
    }
  }
}

}  // namespace

std::vector<Arrival> FileWindow::survey(const Plan& plan) {
  std::vector<std::shared_ptr<Region>> regions;
  {
    const Arrays::Lock lock;
    if (since(looked_for_unmapped_at_) > 2s) {
      Arrays::instance().forget_what_is_gone(Mappings());
      looked_for_unmapped_at_ = Clock::now();
    }
    regions.assign(Arrays::instance().regions.begin(), Arrays::instance().regions.end());
  }
  const bool thorough = ++surveys_ % kThoroughEvery == 1;
  std::vector<Arrival> arrivals;
  next_to_go_.clear();
  cached_ = cached_here_ = size_elsewhere_ = 0;
  const ArrayFile* checked = nullptr;
  for (auto& region : regions) {
    for (SegmentRef ref{std::move(region)};; ++ref.index) {
      const Arrays::Lock lock;
      const Segment* segment = ref.get();
      if (!segment) break;
      if (checked != &segment->file()) segment->file().check_writes();
      checked = &segment->file();
      if (ref.index % kRun == 0 && is_still_empty(ref, kRun)) {
        for (const Segment& each : run_from(ref, kRun)) size_elsewhere_ += size_elsewhere(each);
        ref.index += kRun - 1;
      } else if (auto arrival = survey_segment(ref, thorough)) {
        arrivals.push_back(std::move(*arrival));
      }
    }
  }
  const Arrays::Lock lock;
  std::erase_if(next_to_go_, [](const SegmentRef& ref) { return !ref.get(); });
  std::erase_if(arrivals, [](const Arrival& each) { return !each.segment.get(); });
  order_.note(arrivals, cached_, plan);
  order_.sort(next_to_go_, plan);
  find_passes(arrivals, order_.room_for_passes() / 3);
  seen_ = evicted_ + cached_;
  surveyed_at_ = Clock::now();
  return arrivals;
}

std::optional<Arrival> FileWindow::survey_segment(const SegmentRef& ref, bool thorough) {
  Segment& segment = *ref.get();
  const Bytes cached = count_cached(segment, thorough),
              before = std::exchange(segment.cached, cached);
  cached_ += cached;
  if (cached > 0 && segment.file().is_inherited()) settle_who_counts(segment);
  if (segment.counted_by == CountedBy::kThisProcess) cached_here_ += cached;
  size_elsewhere_ += size_elsewhere(segment);
  if (cached > 0) next_to_go_.push_back(ref);
  if (cached <= before) return std::nullopt;
  if (segment.mode == Mode::kShared) segment.written = false;
  if (before == 0) segment.came_straight_back = surveyed_at_ < segment.evicted_when + kStraightBack;
  // To stay, it needed room for itself and for all that has come in after it.
  return Arrival{ref, cached - before, before == 0,
                 excess(seen_, segment.evicted_at.value_or(0)) + cached};
}

bool FileWindow::write_behind(Bytes keep, Bytes at_most) {
  Bytes older = excess(cached_, keep), started = 0;
  for (const SegmentRef& ref : next_to_go_) {
    {
      const Arrays::Lock lock;
      const Segment* segment = ref.get();
      if (!segment) continue;
      if (segment->cached > older) break;
      older -= segment->cached;
      // Its pages may be written to again at any time.
      if (segment->written || ref.region->is_random) continue;
      if (started >= at_most) return true;
      started += segment->cached;
    }
    start_writing(ref);
  }
  return false;
}

void FileWindow::evict(Bytes bytes) {
  std::size_t count = 0;
  {
    const Arrays::Lock lock;
    for (Bytes chosen = 0; chosen < bytes && count < next_to_go_.size(); ++count) {
      if (const Segment* segment = next_to_go_[count].get()) chosen += segment->cached;
    }
  }
  // The disk writes the next few while we wait for one.
  constexpr std::size_t kInFlight = 4;
  std::vector<SegmentRef> still_mapped;
  for (std::size_t done = 0, started = 0; done < count; ++done) {
    while (started < std::min(count, done + kInFlight)) start_writing(next_to_go_[started++]);
    const SegmentRef& ref = next_to_go_[done];
    unmap(ref, !still_mapped.empty()) ? drop(ref) : still_mapped.push_back(ref);
  }
  if (still_mapped.empty()) return;
  {
    const Arrays::Lock lock;
    const StoppedWorld world;
    for (const SegmentRef& ref : still_mapped) {
      if (world && ref.get() && ref.get()->is_in_file()) ref.get()->unmap_pages_of_file();
    }
  }
  for (const SegmentRef& ref : still_mapped) drop(ref);
}

void FileWindow::start_writing(const SegmentRef& ref) {
  Target target;
  Bytes cached;
  {
    const Arrays::Lock lock;
    Segment* segment = ref.get();
    if (!segment || std::exchange(segment->written, true)) return;
    target = {segment->extent->file(), segment->span};
    cached = segment->cached;
  }
  const DiskWork work;
  note_written(target.file->dirty(target.span).value_or(cached));
  target.file->start_writing(target.span);
}

bool FileWindow::unmap(const SegmentRef& ref, bool world_will_stop) {
  const auto target = target_of(ref);
  if (!target) return true;
  {
    const DiskWork work;
    note_written(target->file->dirty(target->span).value_or(0));
    target->file->finish_writing(target->span);
  }
  const Arrays::Lock lock;
  Segment* segment = ref.get();
  if (!segment) return true;
  segment->cost_of_misses = 0;
  if (std::exchange(segment->is_read_whole, false)) ref.region->advise_reads(false);
  if (world_will_stop && segment->mode == Mode::kPrivate) return false;
  return !segment->is_in_file() || try_to_unmap(*segment);
}

void FileWindow::drop(const SegmentRef& ref) {
  if (const auto target = target_of(ref)) target->file->drop(target->span);
  const Arrays::Lock lock;
  Segment* segment = ref.get();
  if (!segment) return;
  const Bytes before = std::exchange(segment->cached, 0);
  segment->cached = count_cached(*segment, true);
  evicted_ += excess(before, segment->cached);
  cached_ = excess(cached_ + segment->cached, before);
  if (Region& region = *ref.region; region.reads_huge_pages(*segment)) {
    Arrays::instance().set_quick_to_come(region,
                                         region.quick_to_come + excess(before, segment->cached));
  }
  segment->read_ahead = false;
  if (segment->mode == Mode::kShared) segment->written = false;
  segment->is_on_disk = true;
  segment->evicted_when = Clock::now();
  // Pages that cannot be dropped, such as locked ones, must not pass for refaults.
  segment->evicted_at = segment->cached == 0 ? std::optional(evicted_) : std::nullopt;
  if (segment->cached == 0) return;
  // It was touched again or, since a fork, another process maps it.
  segment->came_straight_back = segment->mode == Mode::kShared;
  order_.send_to_back(*segment);
}

}  // namespace oversub::host
