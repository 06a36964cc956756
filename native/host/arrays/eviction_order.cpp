#include "host/arrays/eviction_order.h"

#include <ranges>

#include "host/arrays/arrays.h"
#include "host/arrays/pages.h"
#include "host/arrays/read_ahead.h"

namespace oversub::host {
namespace {

// An array in the cache does not show that it is in use, so its rank must lapse.
constexpr Bytes kWindowsOfRandomRank = 4;
// A segment that was in use as it left gets some laps before it is tried again.
constexpr Bytes kWindowsAfterReturn = 4;
constexpr Bytes kMostWindowsByAge = 64;

}  // namespace

void EvictionOrder::note(std::span<const Arrival> arrivals, Bytes cached, const Plan& plan) {
  check_probe();
  for (const Arrival& arrival : arrivals) {
    Segment& segment = *arrival.segment.get();
    Region& region = *arrival.segment.region;
    if (arrival.is_first) {
      // It has been wanted twice, and what stayed in its place not once.
      if (segment.is_passing && probe_.get() && segment.arrived_at > probed_at_) {
        go_by_age_for_a_while(plan);
      }
      segment.is_reused = segment.is_on_disk && age_of(segment) < plan.window / 2;
      segment.is_passing = segment.is_on_disk && segment.mode == Segment::Mode::kShared &&
                           now_ >= by_age_until_ && cached + plan.lead / 2 > plan.window;
    }
    segment.arrived_at = now_ += arrival.bytes;
    if (region.read_size != ReadSize::kHuge) region.missed_after = now_;
  }
  for (const auto& region : Arrays::instance().regions) {
    region->is_random &= now_ - region->missed_after < kWindowsOfRandomRank * plan.window;
  }
  random_ = Arrays::instance().size_of_random_regions();
  room_for_passes_ = std::max(excess(plan.window, random_ ? random_ + plan.lead / 2 : 0),
                              std::min(plan.lead, plan.window));
}

// For how long its reuse protects it.
Bytes EvictionOrder::windows_wanted(const Segment& segment) const {
  if (segment.came_straight_back) return kWindowsAfterReturn;
  return random_ > 0 && segment.is_reused ? 1 : 0;
}

EvictionOrder::Rank EvictionOrder::rank_of(const SegmentRef& ref, Bytes newest,
                                           const Plan& plan) const {
  const Segment& segment = *ref.get();
  const Bytes age = age_of(segment);
  // All that is cached of it has been wanted, unless it came whole.
  if (ref.region->is_random) return segment.is_full() ? Rank::kRandom : Rank::kWanted;
  if (age < newest) return Rank::kNew;
  if (age < windows_wanted(segment) * plan.window) return Rank::kWanted;
  return segment.is_passing && now_ >= by_age_until_ ? Rank::kPassing : Rank::kOrdinary;
}

void EvictionOrder::sort(std::vector<SegmentRef>& cached, const Plan& plan) {
  const Bytes newest = std::min(room_for_read_ahead() + plan.streaming, room_for_passes_);
  const auto rank = [&](const SegmentRef& ref) { return rank_of(ref, newest, plan); };
  std::ranges::stable_sort(cached, {}, [&](const SegmentRef& ref) {
    // At random all segments keep growing, and the fullest are those that left longest ago.
    const bool goes_in_turn = ref.region->is_random && !ref.get()->is_full();
    const Instant left_at = goes_in_turn ? ref.get()->evicted_when : Instant::max();
    return std::tuple(rank(ref), left_at, ref.get()->arrived_at);
  });
  if (cached.empty() || rank(cached.front()) != Rank::kPassing) return;
  start_probe(std::ranges::equal_range(cached, Rank::kOrdinary, {}, rank), plan);
}

void EvictionOrder::check_probe() {
  const Segment* segment = probe_.get();
  if (!segment || segment->cached == 0) {
    probe_ = {};
  } else if (page_map::has_any_page(segment->address, segment->span.size)) {
    probe_ = {};
    windows_by_age_ = 1;
  }
}

void EvictionOrder::start_probe(std::span<const SegmentRef> ordinary, const Plan& plan) {
  if (probe_.get() || ordinary.empty() || now_ < probed_at_ + plan.streaming) return;
  // A prime stride visits all parts of them early.
  const SegmentRef& chosen = ordinary[probes_++ * 7919 % ordinary.size()];
  const Segment& segment = *chosen.get();
  // Only a shared mapping can be undone and keep its pages.
  if (segment.mode != Segment::Mode::kShared || !page_map::is_open()) {
    return go_by_age_for_a_while(plan);
  }
  segment.unmap_pages_of_file();
  probe_ = chosen;
  probed_at_ = now_;
}

void EvictionOrder::go_by_age_for_a_while(const Plan& plan) {
  by_age_until_ = now_ + windows_by_age_ * plan.window;
  windows_by_age_ = std::min(4 * windows_by_age_, kMostWindowsByAge);
  probe_ = {};
}

}  // namespace oversub::host
