#include "gpu/pager/ordered_cache.h"

#include <algorithm>

namespace oversub {

void OrderedCache::put(Entry entry) {
  entries_.emplace(key_of(*entry.allocation), entry);
  size_ += entry.allocation->size;
}

Allocation* OrderedCache::take(Bytes size, const Timeline& stream) {
  const auto end = entries_.lower_bound({size + size / 8 + 1, 0});
  const auto found = std::find_if(entries_.lower_bound({size, 0}), end, [&](const auto& each) {
    const Fence& freed_at = each.second.freed_at;
    return freed_at.timeline == &stream || freed_at.passed();
  });
  return found == end ? nullptr : remove(found).allocation;
}

OrderedCache::Entry OrderedCache::take_oldest() {
  const auto ticket = [](const auto& each) { return each.second.allocation->ticket; };
  return remove(std::ranges::min_element(entries_, {}, ticket));
}

std::vector<Extent> OrderedCache::extents() const {
  std::vector<Extent> all;
  for (const auto& [key, entry] : entries_) all.push_back({key.second, key.first});
  return all;
}

OrderedCache::Entry OrderedCache::remove(std::map<Key, Entry>::iterator entry) {
  size_ -= entry->first.first;
  return entries_.extract(entry).mapped();
}

}  // namespace oversub
