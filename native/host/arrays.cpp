#include "host/arrays.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "common/notice.h"
#include "host/plan.h"
#include "host/preload/shim.h"
#include "ledger/budget.h"
#include "ledger/ledger.h"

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
  const BudgetRoster* budget = shared_budget();
  const Bytes ways = budget ? std::clamp<Bytes>(budget->seats().size(), 1, 4) : 1;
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
  // In a notebook's kernel, a free can be missed.
  if (const auto stale = blocks_.find(start); stale != blocks_.end() && !stale->second.region) {
    remove(start);
  }
  blocks_.insert_or_assign(start, Block{.size = size, .untouched = size});
  ordinary += size;
  untouched += size;
}

char* Arrays::add_in_file(Bytes size, Bytes alignment, bool& is_zero) {
  if (size <= kLargestInSlab && alignment <= kArrayAlignment) {
    return add_in_slab(round_up(size, kArrayAlignment), is_zero);
  }
  const auto region = Region::create(store, size, std::bit_ceil(alignment), current_segment_size());
  if (!region) return nullptr;
  add_region(region);
  blocks_.emplace(region->start(), Block{.size = size, .region = region});
  is_zero = true;
  return region->start();
}

char* Arrays::add_in_slab(Bytes size, bool& is_zero) {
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
    }
    home = slabs_.insert(slabs_.begin(), {Slab(kSlabSize), region});
    place = home->slab.take(size);
  }
  slabs_.splice(slabs_.begin(), slabs_, home);
  char* start = home->region->start() + place->offset;
  blocks_.emplace(start, Block{.size = size, .region = home->region, .slab = &*home});
  is_zero = place->is_zero;
  return start;
}

bool Arrays::remove(char* start) {
  const auto entry = blocks_.extract(start);
  if (!entry) return true;
  const Block& block = entry.mapped();
  untouched -= block.untouched;
  if (block.is_adoptable()) ordinary -= block.size;
  if (!block.region) return true;
  if (!block.slab) {
    remove_region(block.region);
    return block.region->is_adopted();
  }
  block.slab->slab.give_back(start - block.region->start(), block.size);
  if (block.slab->slab.used() > 0) return false;
  // One empty slab is kept, or a temporary array in a loop would make and destroy one each time.
  slabs_.remove_if([&](const SlabInFile& other) {
    if (other.slab.used() > 0 || &other == block.slab) return false;
    remove_region(other.region);
    return true;
  });
  return false;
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
  block.size = size;
  auto entry = blocks_.extract(start);
  entry.key() = region.start();
  blocks_.insert(std::move(entry));
  return region.start();
}

std::shared_ptr<Region> Arrays::adopt_largest() {
  const auto worth = [](const auto& entry) {
    return entry.second.is_adoptable() ? entry.second.size : 0;
  };
  const auto largest = std::ranges::max_element(blocks_, {}, worth);
  if (largest == blocks_.end() || worth(*largest) == 0 || regions.size() >= kMostRegionsToAdopt) {
    errno = ENOENT;
    return nullptr;
  }
  Block& block = largest->second;
  const Pages pages = whole_pages(largest->first, block.size);
  block.region = Region::adopt(store, pages.start, pages.size, current_segment_size());
  if (!block.region) return nullptr;
  ordinary -= block.size;
  untouched -= std::exchange(block.untouched, 0);
  add_region(block.region);
  any_private = true;
  return block.region;
}

bool Arrays::pin(const char* start, Bytes size) {
  auto entry = blocks_.upper_bound(const_cast<char*>(start));
  if (entry != blocks_.begin()) --entry;
  for (; entry != blocks_.end() && entry->first < start + size; ++entry) {
    Block& block = entry->second;
    if (entry->first + block.size <= start) continue;
    if (block.is_adoptable()) ordinary -= block.size;
    block.pinned = true;
    if (block.region && !block.region->pin(start, size)) return false;
  }
  return true;
}

bool Arrays::is_in_file(const char* start, Bytes size) const {
  return std::ranges::any_of(regions, [&](auto& region) { return region->overlaps(start, size); });
}

void Arrays::recount_untouched() {
  for (auto& [start, block] : blocks_) {
    if (block.untouched == 0) continue;
    const Pages pages = whole_pages(start, block.size);
    const bool is_gone = msync(pages.start, pages.size, MS_ASYNC) != 0;
    const Bytes now = is_gone ? 0 : pages.size - resident_bytes(pages.start, pages.size);
    untouched += now - std::exchange(block.untouched, now);
  }
}

void Arrays::prepare_fork() {
  for (const auto& region : regions) region->prepare_fork();
  for (ArrayFile* file : files()) file->prepare_lease();
  if (!regions.empty()) any_private = true;
}

void Arrays::after_fork(bool in_child) {
  for (ArrayFile* file : files()) {
    in_child ? file->keep_lease_in_child() : file->drop_lease_in_parent();
  }
  if (!in_child) return;
  store.forget_files();
  bool closed = false;
  for (const auto& region : regions) closed |= region->close_shared_in_child();
  if (closed) {
    alert(
        "the kernel would not make a file-backed array copy-on-write (strict overcommit, or "
        "ulimit -d), so this forked process will crash if it touches that array");
  }
}

void Arrays::add_region(const std::shared_ptr<Region>& region) {
  regions.insert(region);
  in_files += region->size();
}

void Arrays::remove_region(std::shared_ptr<Region> region) {
  in_files -= region->size();
  region->release();
  regions.erase(region);
  if (regions.empty()) any_private = false;
}

std::set<ArrayFile*> Arrays::files() const {
  std::set<ArrayFile*> all;
  for (const auto& region : regions) {
    for (const Segment& segment : region->segments) all.insert(&segment.file());
  }
  return all;
}

}  // namespace oversub::host
