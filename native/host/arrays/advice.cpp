#include "host/arrays/advice.h"

#include <sys/mman.h>

#include <algorithm>

#include "host/arrays/mappings.h"

namespace oversub::host {
namespace {

struct Switch {
  int on, off;
};

constexpr Switch kSwitches[] = {
    {MADV_WIPEONFORK, MADV_KEEPONFORK}, {MADV_DONTFORK, MADV_DOFORK}, {MADV_DONTDUMP, MADV_DODUMP}};

// The first range that ends after `start`.
auto first_ending_after(auto& ranges, char* start) {
  auto each = ranges.upper_bound(start);
  return each != ranges.begin() && std::prev(each)->second > start ? std::prev(each) : each;
}

void remove(std::map<char*, char*>& ranges, char* start, char* end) {
  for (auto each = first_ending_after(ranges, start); each != ranges.end() && each->first < end;) {
    const auto [first, last] = *each;
    each = ranges.erase(each);
    if (first < start) ranges.emplace(first, start);
    if (last > end) ranges.emplace(end, last);
  }
}

}  // namespace

bool Advice::is_lasting(int advice) {
  return std::ranges::any_of(kSwitches,
                             [&](Switch s) { return s.on == advice || s.off == advice; });
}

void Advice::note(char* start, Bytes size, int advice) {
  for (std::size_t kind = 0; kind < ranges_.size(); ++kind) {
    if (advice != kSwitches[kind].on && advice != kSwitches[kind].off) continue;
    remove(ranges_[kind], start, start + size);
    if (advice == kSwitches[kind].on) ranges_[kind].emplace(start, start + size);
  }
}

void Advice::forget(char* start, Bytes size) {
  for (Ranges& ranges : ranges_) remove(ranges, start, start + size);
}

void Advice::give_again(char* start, Bytes size) const {
  for (std::size_t kind = 0; kind < ranges_.size(); ++kind) {
    const Ranges& ranges = ranges_[kind];
    for (auto each = first_ending_after(ranges, start); each != ranges.end() && each->first < start + size;
         ++each) {
      char* first = std::max(start, each->first);
      madvise(first, std::min(start + size, each->second) - first, kSwitches[kind].on);
    }
  }
}

void Advice::wipe_in_child() const {
  if (ranges_[0].empty()) return;
  const Mappings mappings;
  for (const auto& [start, end] : ranges_[0]) {
    mappings.for_each_in(start, end - start, [&](const Mapping& part) {
      mmap(part.start, part.size, part.protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
      give_again(part.start, part.size);
    });
  }
}

}  // namespace oversub::host
