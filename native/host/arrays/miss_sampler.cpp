#include "host/arrays/miss_sampler.h"

#include <ranges>

#include "host/arrays/pages.h"

namespace oversub::host {
namespace {

// To look at the pages of one takes as long as a read.
constexpr std::size_t kMostSegmentsInSample = 32;

void add_misses(const SegmentRef& ref, const std::vector<bool>& was_cached, MissSample& sample) {
  const Segment& segment = *ref.get();
  const std::vector<bool> mapped = page_map::mapped_pages(segment.address, segment.span.size);
  using enum MissSample::After;
  auto after = ref.previous().get() && ref.previous().get()->is_full() ? kCached : kUntouched;
  for (std::size_t page = 0; page < mapped.size(); ++page) {
    const auto address = reinterpret_cast<std::uintptr_t>(segment.address) + page * kPageSize;
    if (page < was_cached.size() && was_cached[page]) {
      after = after == kMiss ? kMiss : kCached;
    } else if (mapped[page]) {
      sample.add(address, std::exchange(after, kMiss), segment.came_straight_back);
    } else {
      after = kUntouched;
    }
  }
}

}  // namespace

void MissSampler::note(std::span<const Arrival> arrivals, const ReadCosts& costs) {
  std::vector<const Arrival*> largest_first;
  for (const Arrival& each : arrivals) {
    if (!each.segment.region->reads_huge_pages(*each.segment.get())) largest_first.push_back(&each);
  }
  const bool has_begun = !segments_.empty();
  std::ranges::sort(largest_first, std::greater(), &Arrival::bytes);
  for (const Arrival* arrival : largest_first) {
    const SegmentRef& ref = arrival->segment;
    const Segment& segment = *ref.get();
    const std::pair key{ref.region.get(), ref.index};
    const auto known = segments_.find(key);
    // Since a fork, what is first seen may have been there all along.
    const bool is_all_new =
        arrival->is_first && (segment.evicted_at || !segment.file().is_inherited());
    if (known != segments_.end()) {
      known->second.arrived += arrival->bytes;
    } else if (segments_.size() < kMostSegmentsInSample || arrival == largest_first.front()) {
      segments_[key] = is_all_new
                           ? Sampled{ref, {}, arrival->bytes}
                           : Sampled{ref, resident_pages(segment.address, segment.span.size)};
    }
    if (has_begun || is_all_new) cost_ += costs.of(arrival->bytes, ref.region->read_size);
  }
}

std::map<Region*, MissSample> MissSampler::misses(const ReadCosts& costs) const {
  std::map<Region*, MissSample> samples;
  for (const Sampled& each : std::views::values(segments_)) {
    const Segment* segment = each.segment.get();
    if (!segment || each.segment.region->reads_huge_pages(*segment) || each.arrived == 0) continue;
    MissSample& sample = samples.try_emplace(each.segment.region.get(), costs).first->second;
    add_misses(each.segment, each.was_cached, sample);
  }
  std::erase_if(samples, [](const auto& each) { return each.second.is_empty(); });
  return samples;
}

}  // namespace oversub::host
