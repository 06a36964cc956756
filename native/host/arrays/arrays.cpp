#include "host/arrays/arrays.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "base/notice.h"
#include "budget/budget_table.h"
#include "budget/ledger.h"
#include "host/arrays/copy_hints.h"
#include "host/arrays/pages.h"
#include "host/malloc/preload/shim.h"
#include "host/watchdog/plan.h"

namespace oversub::host {
namespace {

constexpr Bytes kSlabSize = 32 * kMiB;
constexpr Bytes kLargestInSlab = 4 * kMiB;
// An adopted block can cost two mappings, and Linux allows 65,530 unless told otherwise.
constexpr std::size_t kMostRegionsToAdopt = 16384;

constinit std::mutex g_mutex;
[[gnu::tls_model("initial-exec")]] constinit thread_local bool t_holds_lock = false;

// Smaller where other processes may come to divide the window.
Bytes current_segment_size() {
  const BudgetTable* budget = shared_budget();
  const Bytes ways = budget ? std::clamp<Bytes>(budget->slots().size(), 1, 4) : 1;
  return segment_size(Ledger::instance().host.limit() / ways);
}

struct Pages {
  char* start;
  Bytes size;
};

// The allocator keeps its own data in the partial pages at either end of a block.
Pages whole_pages(char* start, Bytes size) {
  const auto at = reinterpret_cast<uintptr_t>(start);
  const Bytes first = round_up(at, getpagesize()), end = round_down(at + size, getpagesize());
  return {start + (first - at), excess(end, first)};
}

// The first block that ends after `start`.
auto first_from(auto& blocks, const char* start) {
  const auto after = blocks.upper_bound(const_cast<char*>(start));
  if (after == blocks.begin()) return after;
  const auto before = std::prev(after);
  return before->first + before->second.size > start ? before : after;
}

}  // namespace

Arrays::Lock::Lock() {
  t_holds_lock = true;
  g_mutex.lock();
}

Arrays::Lock::~Lock() {
  g_mutex.unlock();
  t_holds_lock = false;
}

bool Arrays::Lock::is_held() { return t_holds_lock; }

Arrays& Arrays::instance() {
  static Arrays& arrays = *new Arrays;
  return arrays;
}

void Arrays::add_ordinary(char* start, Bytes size) {
  insert(start, {.size = size, .untouched = size});
}

void Arrays::add_zeros(char* start, Bytes size, Bytes huge_part) {
  insert(start, {.size = size, .untouched = size, .may_stay_zero = true, .huge_part = huge_part});
  keep_pages_small(start, size);
}

void Arrays::keep_pages_small(char* start, Bytes size) {
  for (auto each = first_from(blocks_, start); each != blocks_.end() && each->first < start + size;
       ++each) {
    const Block& block = each->second;
    if (block.region || !block.has_small_pages()) continue;
    const Pages rest = whole_pages(each->first + block.huge_part, block.size - block.huge_part);
    if (rest.size >= kHugePage) madvise(rest.start, rest.size, MADV_NOHUGEPAGE);
  }
}

bool Arrays::expects_filling(Bytes size) const {
  return size <= 2 * largest_filled_zeros_ || blocks_of_zeros_ >= kMostRegionsToAdopt / 2;
}

// Any block that is in the way was freed by a route that we do not see.
void Arrays::insert(char* start, Block block) {
  bool had_region = false;
  for (auto stale = first_from(blocks_, start);
       stale != blocks_.end() && stale->first < start + block.size;) {
    had_region |= extract(stale++).region != nullptr;
  }
  if (had_region) {
    const Mappings mappings;
    forget_what_is_gone(mappings);
    // The allocator may have handed out pages that are still in a file, and that serve as well.
    block.pinned = !block.region && is_in_file(start, block.size);
  }
  if (block.is_adoptable()) ordinary += block.size;
  blocks_of_zeros_ += block.may_stay_zero;
  const Bytes bytes = std::exchange(block.untouched, 0);
  set_untouched(blocks_.emplace(start, std::move(block)).first->second, bytes);
}

Arrays::Block Arrays::extract(Blocks::iterator place) {
  Block& block = place->second;
  set_untouched(block, 0);
  if (block.is_adoptable()) ordinary -= block.size;
  blocks_of_zeros_ -= block.may_stay_zero;
  advice.forget(place->first, block.size);
  return std::move(blocks_.extract(place).mapped());
}

void Arrays::set_untouched(Block& block, Bytes bytes) {
  untouched_huge += std::min(bytes, block.huge_part) - std::min(block.untouched, block.huge_part);
  const Bytes change = bytes - std::exchange(block.untouched, bytes);
  untouched += change;
  if (block.may_stay_zero) untouched_zeros += change;
}

char* Arrays::add_in_file(Bytes size, Bytes alignment, Fresh& fresh) {
  if (size <= kLargestInSlab && alignment <= kArrayAlignment) {
    return add_in_slab(round_up(size, kArrayAlignment), fresh);
  }
  const auto region = Region::create(store, size, std::bit_ceil(alignment), current_segment_size());
  if (!region) return nullptr;
  insert(region->start(), {.size = size, .region = region});
  add_region(region);
  return region->start();
}

char* Arrays::add_in_slab(Bytes size, Fresh& fresh) {
  const Bytes header = frees_may_be_missed ? kArrayAlignment : 0;
  size += header;
  std::optional<Slab::Place> place;
  auto home = std::ranges::find_if(slabs_, [&](SlabInFile& each) {
    return each.slab.room() >= size && (place = each.slab.take(size));
  });
  if (home == slabs_.end()) {
    const auto region = Region::create(store, kSlabSize, 0, current_segment_size());
    if (!region) return nullptr;
    add_region(region);
    if (const auto previous = std::exchange(newest_slab_, region).lock()) {
      previous->successor = region;
      region->predecessor = previous;
    }
    home = slabs_.insert(slabs_.begin(), {Slab(kSlabSize), region});
    place = home->slab.take(size);
  }
  slabs_.splice(slabs_.begin(), slabs_, home);
  char* start = home->region->start() + place->offset + header;
  fresh = {place->is_zero, header ? size - header : 0};
  insert(start, {.size = size - header, .region = home->region, .slab = &*home});
  return start;
}

bool Arrays::remove(char* start) {
  const auto found = blocks_.find(start);
  if (found == blocks_.end()) return true;
  const Block block = extract(found);
  if (!block.region) return true;
  if (!block.slab) {
    remove_region(block.region);
    return block.region->is_adopted();
  }
  const Bytes header = frees_may_be_missed ? kArrayAlignment : 0;
  block.slab->slab.give_back(start - header - block.region->start(), header + block.size);
  if (block.slab->slab.used() > 0) return false;
  // One empty slab is kept, or a temporary array in a loop would make and destroy one each time.
  slabs_.remove_if([&](const SlabInFile& other) {
    if (other.slab.used() > 0 || &other == block.slab) return false;
    remove_region(other.region);
    return true;
  });
  return false;
}

void Arrays::forget_what_is_gone(const Mappings& mappings) {
  std::vector<std::shared_ptr<Region>> gone;
  std::ranges::copy_if(regions, std::back_inserter(gone),
                       [&](const auto& region) { return region->is_gone(mappings); });
  for (const auto& region : gone) {
    for (auto each = first_from(blocks_, region->start());
         each != blocks_.end() && each->first < region->start() + region->size();) {
      each->second.region == region ? void(extract(each++)) : void(++each);
    }
    slabs_.remove_if([&](const SlabInFile& slab) { return slab.region == region; });
    forget_region(region);
  }
}

bool Arrays::is_allocators(char* start) const {
  const auto block = blocks_.find(start);
  return block == blocks_.end() || !block->second.region || block->second.region->is_adopted();
}

Bytes Arrays::size_in_file(char* start) const {
  const auto block = blocks_.find(start);
  return block != blocks_.end() && block->second.region ? block->second.size : 0;
}

char* Arrays::resize_in_file(char* start, Bytes size) {
  Block& block = blocks_.at(start);
  if (size <= block.size && size > block.size / 2) return start;
  Region& region = *block.region;
  if (size < block.size || block.slab || region.is_adopted()) return nullptr;
  const Bytes before = region.size();
  // Each growth remaps the whole block, so leave room for the next few.
  if (size > before &&
      !region.grow(store, std::max(size, before + before / 4), current_segment_size())) {
    return nullptr;
  }
  in_files += region.size() - before;
  if (region.size() > before) set_quick_to_come(region, region.size());
  Block grown = extract(blocks_.find(start));
  grown.size = size;
  insert(region.start(), std::move(grown));
  return region.start();
}

std::shared_ptr<Region> Arrays::adopt_fullest() {
  const auto worth = [](const auto& entry) {
    const Block& block = entry.second;
    return block.is_adoptable() ? excess(block.size - block.untouched, 2 * getpagesize()) : 0;
  };
  const auto fullest = std::ranges::max_element(blocks_, {}, worth);
  if (fullest == blocks_.end() || worth(*fullest) == 0 || regions.size() >= kMostRegionsToAdopt) {
    errno = ENOENT;
    return nullptr;
  }
  Block& block = fullest->second;
  const Pages pages = whole_pages(fullest->first, block.size);
  block.region = Region::adopt(store, pages.start, pages.size, current_segment_size());
  if (!block.region) return nullptr;
  block.region->is_sparse = block.may_stay_zero;
  ordinary -= block.size;
  set_untouched(block, 0);
  add_region(block.region);
  any_private = true;
  return block.region;
}

void Arrays::note_advice(char* start, Bytes size, int kind) {
  for (auto each = first_from(blocks_, start); each != blocks_.end() && each->first < start + size;
       ++each) {
    const Pages pages = whole_pages(each->first, each->second.size);
    char *first = std::max(start, pages.start),
         *end = std::min(start + size, pages.start + pages.size);
    if (first < end) advice.note(first, end - first, kind);
  }
}

Bytes Arrays::bytes_in_files(const char* start, Bytes size) const {
  Bytes total = 0;
  for (const auto& region : regions) {
    for (const Segment& segment : region->segments_in(start, size)) {
      if (segment.mode == Segment::Mode::kAnonymous) continue;
      total += std::min<const char*>(start + size, segment.address + segment.span.size) -
               std::max<const char*>(start, segment.address);
    }
  }
  return total;
}

template <class Visit>
bool Arrays::for_each_segment_in(char* start, Bytes size, Visit visit) {
  std::optional<Mappings> mappings;
  bool all = true;
  for (const auto& region : regions) {
    for (Segment& segment : region->segments_in(start, size)) {
      all &= visit(segment, mappings ? *mappings : mappings.emplace());
      any_private = true;
    }
  }
  return all;
}

bool Arrays::make_private(char* start, Bytes size) {
  return for_each_segment_in(start, size, [&](Segment& segment, const Mappings& mappings) {
    return segment.make_private(start, size, mappings, advice);
  });
}

bool Arrays::make_zero(char* start, Bytes size) {
  return for_each_segment_in(start, size, [&](Segment& segment, const Mappings& mappings) {
    return segment.make_zero(start, size, mappings, advice);
  });
}

bool Arrays::pin(char* start, Bytes size) {
  for (auto each = first_from(blocks_, start); each != blocks_.end() && each->first < start + size;
       ++each) {
    Block& block = each->second;
    if (block.is_adoptable()) ordinary -= block.size;
    block.pinned = true;
  }
  return for_each_segment_in(start, size, [&](Segment& segment, const Mappings& mappings) {
    // The kernel lets no device keep writable pages of a file; from a private mapping it copies.
    if (!segment.make_private(segment.address, segment.span.size, mappings, advice)) return false;
    segment.mode = Segment::Mode::kPinned;
    return true;
  });
}

void Arrays::recount_untouched(Zeros zeros) {
  for (auto& [start, block] : blocks_) {
    const Zeros needed = block.has_small_pages() ? Zeros::kAll : Zeros::kInHugePages;
    if (block.untouched == 0 || (block.may_stay_zero && zeros < needed)) continue;
    const Pages pages = whole_pages(start, block.size);
    const bool is_gone = msync(pages.start, pages.size, MS_ASYNC) != 0;
    set_untouched(block, is_gone ? 0 : pages.size - resident_bytes(pages.start, pages.size));
  }
}

Bytes Arrays::size_of_random_regions() const {
  Bytes total = 0;
  for (const auto& region : regions) total += region->is_random ? region->size() : 0;
  return total;
}

void Arrays::mark_cold() const {
  for (const auto& [start, block] : blocks_) {
    if (block.pinned || (block.region && !block.region->is_adopted())) continue;
    const Pages pages = whole_pages(start, block.size);
    mark_pages_cold(pages.start, pages.size);
  }
}

void Arrays::prepare_fork() {
  const auto lend = [&](Segment& segment, const Mappings& mappings) {
    segment.extent->lend();
    return segment.make_private(segment.address, segment.span.size, mappings, advice);
  };
  fork_left_some_shared_ = !for_each_segment_in(nullptr, Bytes{1} << 62, lend);
  lent_files_ = files();
  leases_.reserve(lent_files_.size());
  for (ArrayFile* file : lent_files_) file->prepare_lease();
}

void Arrays::after_fork_in_parent() {
  for (ArrayFile* file : lent_files_) file->drop_lease_in_parent();
}

void Arrays::after_fork_in_child(void (*take_leases)(std::span<const int>)) {
  mlocks_under_way = 0;
  leases_.clear();
  for (ArrayFile* file : lent_files_) {
    if (const int lease = file->keep_lease_in_child(); lease >= 0) leases_.push_back(lease);
  }
  if (!leases_.empty()) take_leases(leases_);
  store.forget_files();
  advice.wipe_in_child();
  for (const auto& region : regions) {
    region->missed_after = 0;
    for (Segment& segment : region->segments) {
      segment.counted_by = Segment::CountedBy::kAnother;
      segment.evicted_at.reset();
      segment.refaults = 0;
      segment.arrived_at = 0;
      segment.is_on_disk = segment.is_in_file();
      segment.is_passing = false;
    }
  }
  if (fork_left_some_shared_) {
    alert(
        "the kernel would not make a file-backed array copy-on-write (strict overcommit, or "
        "ulimit -d), so this forked process will crash if it touches that array");
  }
}

void Arrays::add_region(const std::shared_ptr<Region>& region) {
  regions.insert(region);
  in_files += region->size();
  if (!region->is_adopted()) set_quick_to_come(*region, region->size());
}

void Arrays::remove_region(std::shared_ptr<Region> region) {
  region->release();
  forget_region(std::move(region));
}

void Arrays::forget_region(std::shared_ptr<Region> region) {
  in_files -= region->size();
  set_quick_to_come(*region, 0);
  region->segments.clear();
  regions.erase(region);
  if (!regions.empty()) return;
  any_private = false;
  // No survey will do so, and ordinary arrays get the same addresses.
  withdraw_copy_hints();
}

std::set<ArrayFile*> Arrays::files() const {
  std::set<ArrayFile*> all;
  for (const auto& region : regions) {
    for (const Segment& segment : region->segments) all.insert(&segment.file());
  }
  return all;
}

}  // namespace oversub::host
