#include "host/libraries/mapping_table.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <span>

#include "budget/ledger.h"
#include "host/arrays/pages.h"
#include "host/interpose.h"
#include "host/libraries/shared_copy.h"
#include "host/threads/signals.h"

namespace oversub::host {
namespace {

// Allocators map at least this much at a time. Python's own arenas are smaller.
constexpr Bytes kSmallestNoted = 2 * kMiB;
// In place of a caller.
constexpr std::uintptr_t kSharedCopy = 1;

struct NotedMapping {
  std::atomic<std::uintptr_t> start, end, caller;

  bool is_vacant() const { return end == 0; }
  bool overlaps(std::uintptr_t from, std::uintptr_t to) const { return from < end && start < to; }
};

constinit std::array<NotedMapping, 4096> g_mappings{};
constinit std::atomic<std::size_t> g_mappings_used{0};  // the most there have been
constinit std::atomic<pid_t> g_table_locked_by{0};

std::span<NotedMapping> mappings() { return {g_mappings.data(), g_mappings_used}; }

// For writers. Its holder takes no signal, and so is never paused. A fork takes over its parent's.
class TableLock {
 public:
  TableLock() {
    const pid_t process = getpid();
    while (g_table_locked_by.exchange(process) == process) sched_yield();
  }
  ~TableLock() { g_table_locked_by = 0; }

 private:
  const SignalMask mask_ = SignalMask::all();
};

// In a full table it goes unlisted.
void add_mapping(std::uintptr_t start, std::uintptr_t end, std::uintptr_t caller) {
  const auto vacant = std::ranges::find_if(g_mappings, &NotedMapping::is_vacant);
  if (start >= end || vacant == g_mappings.end()) return;
  vacant->start = start;
  vacant->caller = caller;
  vacant->end = end;
  raise_to<std::size_t>(g_mappings_used, vacant - g_mappings.begin() + 1);
}

void note_mapping(void* address, Bytes size, std::uintptr_t caller) {
  const auto start = reinterpret_cast<std::uintptr_t>(address);
  const TableLock lock;
  add_mapping(start, start + round_up(size, getpagesize()), caller);
}

// Before the addresses can pass to anything else. Returns whose they were, or 0.
std::uintptr_t forget_mapping(void* address, Bytes size) {
  const auto from = reinterpret_cast<std::uintptr_t>(address);
  const std::uintptr_t to = from + round_up(size, getpagesize());
  const auto is_hit = [&](const NotedMapping& each) { return each.overlaps(from, to); };
  if (std::ranges::none_of(mappings(), is_hit)) return 0;
  const TableLock lock;
  std::uintptr_t caller = 0;
  for (NotedMapping& each : mappings()) {
    if (!is_hit(each)) continue;
    caller = each.caller;
    const std::uintptr_t start = each.start, end = each.end.exchange(0);
    // Another thread's look may miss the remains, and a stale copy would have data discarded.
    if (caller == kSharedCopy) continue;
    add_mapping(start, from, caller);
    add_mapping(to, end, caller);
  }
  return caller;
}

using Mmap = void*(void*, std::size_t, int, int, int, off_t);

constinit Mmap *g_mmap, *g_mmap64;
int (*g_munmap)(void*, std::size_t);
void* (*g_mremap)(void*, std::size_t, std::size_t, int, void*);

template <Mmap*& kOriginal>
void* on_mmap(void* address, std::size_t size, int protection, int flags, int fd, off_t offset) {
  if (flags & MAP_FIXED) forget_mapping(address, size);
  void* start = kOriginal(address, size, protection, flags, fd, offset);
  if (start == MAP_FAILED || protection == PROT_NONE) return start;
  if (flags & MAP_ANONYMOUS) {
    const auto caller = reinterpret_cast<std::uintptr_t>(__builtin_return_address(0));
    if (size >= kSmallestNoted) note_mapping(start, size, caller);
  } else if ((flags & MAP_SHARED) && SharedCopy::is_one(fd)) {
    note_mapping(start, size, kSharedCopy);
  }
  return start;
}

int on_munmap(void* address, std::size_t size) {
  forget_mapping(address, size);
  return g_munmap(address, size);
}

void* on_mremap(void* address, std::size_t size, std::size_t new_size, int flags, void* target) {
  const std::uintptr_t caller = forget_mapping(address, size);
  if (flags & MREMAP_FIXED) forget_mapping(target, new_size);
  void* start = g_mremap(address, size, new_size, flags, target);
  if (caller && start != MAP_FAILED) note_mapping(start, new_size, caller);
  return start;
}

Bytes resident_between(std::uintptr_t start, std::uintptr_t end) {
  const Bytes page = getpagesize();
  std::array<unsigned char, 2048> states;
  Bytes pages = 0;
  for (; start < end; start += states.size() * page) {
    const Bytes size = std::min<Bytes>(end - start, states.size() * page);
    if (mincore(reinterpret_cast<void*>(start), size, states.data()) != 0) break;
    for (const unsigned char state : std::span(states).first(size / page)) pages += state & 1;
  }
  return pages * page;
}

bool is_shared_copy(const NotedMapping& mapping) {
  return !mapping.is_vacant() && mapping.caller == kSharedCopy;
}

}  // namespace

void interpose_mapping_calls() {
  const Interposition functions[] = {{"mmap", on_mmap<g_mmap>, g_mmap},
                                     {"mmap64", on_mmap<g_mmap64>, g_mmap64},
                                     {"munmap", on_munmap, g_munmap},
                                     {"mremap", on_mremap, g_mremap}};
  interpose(functions);
}

void for_each_private_mapping(FunctionRef<void(std::uintptr_t, Bytes)> visit) {
  for (const NotedMapping& each : mappings()) {
    const std::uintptr_t end = each.end, start = each.start, caller = each.caller;
    // Unless it has been replaced meanwhile.
    if (end != 0 && caller != kSharedCopy && each.end == end) {
      visit(caller, resident_between(start, end));
    }
  }
}

bool maps_shared_copies() { return std::ranges::any_of(mappings(), is_shared_copy); }

void release_shared_copies() {
  const TableLock lock;
  for (const NotedMapping& each : mappings()) {
    if (!is_shared_copy(each)) continue;
    // It may have been unmapped by a route that we do not see, and other memory put in its place.
    page_map::unmap_pages_of_files(reinterpret_cast<char*>(each.start.load()),
                                   each.end - each.start);
  }
}

}  // namespace oversub::host
