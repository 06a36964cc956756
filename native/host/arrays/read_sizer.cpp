#include "host/arrays/read_sizer.h"

#include <ranges>

#include "host/arrays/arrays.h"
#include "host/arrays/copy_hints.h"
#include "host/arrays/evictor.h"
#include "host/arrays/pages.h"

namespace oversub::host {
namespace {

// A sample takes about 15 ms, in which a pass would have gone much further.
constexpr Bytes kSampleCost = 256 * kReadDelay;
constexpr Duration kLongestBetweenTrials = 2s;
constexpr Bytes kMostReachedByPasses = 12 * kHugePage;
constexpr Duration kLongestDecision = 200ms;
constexpr Duration kBetweenSamples = 20ms;
constexpr unsigned kSamplesOfLongPass = 8;
constexpr Bytes kLeastToSuspect = 32 * kMiB;
constexpr Duration kLately = 1s;

bool is_in_pass(const SegmentRef& ref) {
  const auto is_full = [](const SegmentRef& each) { return each.get() && each.get()->is_full(); };
  const Segment& segment = *ref.get();
  return !segment.came_straight_back &&
         (segment.read_ahead || is_full(ref.previous()) || is_full(ref.next()));
}

bool is_in_random_use(const std::shared_ptr<Region>& region) {
  return region->is_random && since(region->missed_at) < kLately;
}

}  // namespace

void ReadSizer::note(std::span<const Arrival> arrivals, const EvictionOrder& order,
                     const State& state, const Plan& plan) {
  // Huge reads wait for the room that the plan has kept for them since they were chosen.
  if (state.cached <= plan.window + plan.lead / 2 || !evictor_status().can_evict) {
    for (const auto& region : Arrays::instance().regions) region->advise_reads(true);
  }
  for (const Arrival& arrival : arrivals) {
    Region& region = *arrival.segment.region;
    Segment& segment = *arrival.segment.get();
    if (region.read_size != ReadSize::kPage && !segment.is_read_whole) suspect(arrival);
    if (region.read_size == ReadSize::kHuge) continue;
    region.missed_at = Clock::now();
    segment.cost_of_misses += costs_.of(arrival.bytes, region.read_size);
  }
  if (!std::exchange(has_just_changed_, false) && Clock::now() >= next_sample_) {
    sampler_.note(arrivals, costs_);
    if (sampler_.cost() >= kSampleCost) judge_sample();
  }
  start_trial_if_due(plan.window);
  spare_the_reserve(state);
  read_whole_what_fits(order, plan);
  put_small_reads_in_force();
}

Bytes ReadSizer::weight_of(const Arrival& arrival) const {
  const Region& region = *arrival.segment.region;
  if (!region.is_random || region.reads_huge_pages(*arrival.segment.get())) return arrival.bytes;
  const Bytes cost = costs_.of(arrival.bytes, region.read_size);
  return static_cast<Bytes>(static_cast<double>(cost) / costs_.of(kHugePage, ReadSize::kHuge) *
                            kHugePage);
}

void ReadSizer::suspect(const Arrival& arrival) {
  if (!arrival.segment.get()->is_on_disk || is_in_pass(arrival.segment)) return;
  if (since(std::exchange(suspected_at_, Clock::now())) > kLately) suspects_.clear();
  suspects_[arrival.segment.region] += arrival.bytes;
}

void ReadSizer::start_trial_if_due(Bytes window) {
  if (since(tried_at_) < between_trials_ || !page_map::is_open()) return;
  std::erase_if(suspects_, [](const auto& each) { return each.first->segments.empty(); });
  Bytes size = 0, read = 0;
  for (const auto& [region, bytes] : suspects_) size += region->size(), read += bytes;
  // What fits is best read whole.
  if (read < kLeastToSuspect + (size <= window ? size : 0)) return;
  if (!std::exchange(has_measured_cluster_, true)) {
    costs_ = ReadCosts(ArrayFile::cluster_size(Arrays::instance().store.folder()));
  }
  for (const auto& region : std::views::keys(suspects_)) {
    region->read_size = ReadSize::kPage;
    region->is_on_trial = true;
  }
  suspects_.clear();
  sampler_.clear();
  next_sample_ = Clock::now();
  tried_at_ = Clock::now();
  deciding_until_ = tried_at_ + kLongestDecision;
  between_trials_ = std::min(2 * between_trials_, kLongestBetweenTrials);
}

void ReadSizer::judge_sample() {
  const std::map<Region*, MissSample> samples = sampler_.misses(costs_);
  if (samples.empty() && sampler_.cost() < 4 * kSampleCost) return;

  // Over all regions together, since an array may be a list of small ones.
  Bytes places = 0, read = 0;
  for (const auto& [region, sample] : samples) {
    places += sample.bytes_touched(ReadSize::kHuge);
    read += sample.bytes_touched(region->read_size);
  }
  const bool is_scattered = places >= std::max(kMostReachedByPasses, 2 * read);
  bool has_changed = false, are_all_passes = !samples.empty();
  for (const auto& [region, sample] : samples) {
    has_changed |= judge(*region, sample, is_scattered);
    are_all_passes &= region->read_size == ReadSize::kHuge;
  }
  if (are_all_passes) end_trial();
  sampler_.clear();
  if (has_changed) return;
  deciding_until_ = {};
  next_sample_ = Clock::now() + kBetweenSamples;
}

bool ReadSizer::judge(Region& region, const MissSample& sample, bool is_scattered) {
  region.is_on_trial = false;
  // Where the cache nearly holds all that is wanted, whatever else is read pushes some of that out.
  ReadSize size = sample.cheapest(is_sparing_ && region.is_random ? 3 : 1);
  region.samples_like_a_pass = size == ReadSize::kHuge ? region.samples_like_a_pass + 1 : 0;
  // It takes long to gather what random use needs, so a brief pass must not undo that.
  if (region.samples_like_a_pass >= (is_sparing_ ? kSamplesOfLongPass : 2))
    region.is_random = false;
  if (is_scattered && size != ReadSize::kHuge && !std::exchange(region.is_random, true)) {
    between_trials_ = kBetweenTrials;
  }
  if (region.is_random && region.samples_like_a_pass == 1) return false;
  if (is_sparing_ || region.is_random) size = std::min(size, costs_.largest_small_size());
  // Only a trial can show that smaller reads would do.
  if (size <= region.read_size) return false;
  region.read_size = size;
  return true;
}

// It has found passes, and would probably find the same in the regions that it has not reached.
void ReadSizer::end_trial() {
  for (const auto& region : Arrays::instance().regions) {
    if (std::exchange(region->is_on_trial, false) && !region->is_random)
      region->read_size = ReadSize::kHuge;
  }
}

// Huge reads cost a good part of the window, which may be just what random use is short of.
void ReadSizer::spare_the_reserve(const State& state) {
  const Bytes random = Arrays::instance().size_of_random_regions();
  State with = state, without = state;
  with.quick_to_come = ~Bytes{0};
  without.quick_to_come = 0;
  const Plan least = plan_for(with), most = plan_for(without);
  is_sparing_ = costs_.largest_small_size() == ReadSize::kCluster && random > 0 &&
                random + least.streaming > least.window && most.window > least.window &&
                random < 2 * most.window;
  if (!is_sparing_) return;
  for (const auto& region : Arrays::instance().regions)
    region->read_size = std::min(region->read_size, ReadSize::kCluster);
}

void ReadSizer::read_whole_what_fits(const EvictionOrder& order, const Plan& plan) {
  Bytes taken = plan.streaming / 4, wanted = taken;
  Instant evicted_when{};
  in_random_use_ = 0;
  for (const auto& region : Arrays::instance().regions) {
    const bool is_random = is_in_random_use(region);
    if (is_random) in_random_use_ += region->size();
    for (const Segment& each : region->segments) {
      const bool is_young = order.age_of(each) < plan.window / 4;
      if (!is_random && !each.is_reused && !is_young) continue;
      taken += each.is_read_whole ? each.span.size : each.cached;
      wanted += is_random ? each.span.size : each.cached;
      if (is_random) evicted_when = std::max(evicted_when, each.evicted_when);
    }
  }
  // What room there is was made by evicting them, and would have to be made again.
  const bool has_room = wanted <= plan.window || taken + plan.streaming < plan.window ||
                        since(evicted_when) > kLately;
  for (const auto& region : Arrays::instance().regions | std::views::filter(is_in_random_use)) {
    for (Segment& each : region->segments) {
      const Bytes rest = excess(each.span.size, each.cached);
      // Not before its misses have cost as much as that will.
      if (each.is_read_whole || each.cost_of_misses < costs_.of(rest, ReadSize::kHuge)) continue;
      if (rest > 0 && (!has_room || taken + rest > plan.window)) continue;
      each.is_read_whole = true;
      taken += rest;
    }
  }
}

void ReadSizer::put_small_reads_in_force() {
  CopyHints hints;
  for (const auto& region : Arrays::instance().regions) {
    has_just_changed_ |= region->advise_reads(false);
    Bytes quick = 0;
    for (const Segment& each : region->segments) {
      if (!each.is_in_file() || each.is_full()) continue;
      if (region->reads_huge_pages(each)) {
        quick += each.span.size - each.cached;
      } else {
        hints.add(each.address, each.span.size);
      }
    }
    Arrays::instance().set_quick_to_come(*region, quick);
  }
  hints.put_in_force();
}

}  // namespace oversub::host
