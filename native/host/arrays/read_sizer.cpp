#include "host/arrays/read_sizer.h"

#include <ranges>

#include "host/arrays/arrays.h"
#include "host/arrays/copy_hints.h"
#include "host/arrays/pages.h"

namespace oversub::host {
namespace {

// A sample takes about 15 ms, in which a pass would have gone much further.
constexpr Bytes kSampleCost = 256 * kReadDelay;
constexpr Duration kBetweenTrials = 500ms;
constexpr Duration kBetweenSamples = 20ms;
constexpr Bytes kLeastToSuspect = 32 * kMiB;
constexpr Duration kLately = 1s;
// To look at the pages of one takes as long as a read.
constexpr std::size_t kMostSegmentsInSample = 32;

bool is_in_pass(const SegmentRef& ref) {
  const auto is_full = [](const SegmentRef& each) { return each.get() && each.get()->is_full(); };
  const Segment& segment = *ref.get();
  return !segment.came_straight_back &&
         (segment.read_ahead || is_full(ref.previous()) || is_full(ref.next()));
}

bool is_in_random_use(const std::shared_ptr<Region>& region) {
  return region->read_size != ReadSize::kHuge && since(region->missed_at) < kLately;
}

Bytes uncached_bytes(const Region& region) {
  Bytes total = 0;
  for (const Segment& each : region.segments) {
    if (each.is_in_file()) total += excess(each.span.size, each.cached);
  }
  return total;
}

void add_misses(const Segment& segment, const std::vector<bool>& was_cached, MissSample& sample) {
  const std::vector<bool> mapped = page_map::mapped_pages(segment.address, segment.span.size);
  bool is_in_run = false;
  for (std::size_t page = 0; page < mapped.size(); ++page) {
    if (page < was_cached.size() && was_cached[page]) continue;
    const bool starts_run = !std::exchange(is_in_run, mapped[page]);
    const auto address = reinterpret_cast<std::uintptr_t>(segment.address) + page * kPageSize;
    if (mapped[page]) sample.add(address, starts_run, segment.came_straight_back);
  }
}

}  // namespace

void ReadSizer::note(std::span<const Arrival> arrivals, const State& state, const Plan& plan) {
  // Huge reads wait for the room that the plan has kept for them since they were chosen.
  for (const auto& region : Arrays::instance().regions) {
    const bool has_room = state.cached <= plan.window + plan.lead / 2;
    if (region->read_size == ReadSize::kHuge && has_room) region->advise_reads();
  }
  for (const Arrival& arrival : arrivals) {
    Region& region = *arrival.segment.region;
    if (region.read_size != ReadSize::kPage) suspect(arrival);
    if (region.read_size == ReadSize::kHuge) continue;
    region.missed_at = Clock::now();
    region.cost_of_misses += costs_.of(arrival.bytes, region.read_size);
  }
  if (!std::exchange(has_just_changed_, false)) sample(arrivals);
  start_trial_if_due(plan.window);
  read_whole_what_fits(plan);
  put_small_reads_in_force();
}

Bytes ReadSizer::weight_of(const Arrival& arrival) const {
  const Bytes cost = costs_.of(arrival.bytes, arrival.segment.region->read_size);
  return static_cast<Bytes>(static_cast<double>(cost) / costs_.of(kHugePage, ReadSize::kHuge) *
                            kHugePage);
}

void ReadSizer::suspect(const Arrival& arrival) {
  if (!arrival.segment.get()->is_on_disk || is_in_pass(arrival.segment)) return;
  if (since(std::exchange(suspected_at_, Clock::now())) > kLately) suspects_.clear();
  suspects_[arrival.segment.region] += arrival.bytes;
}

void ReadSizer::start_trial_if_due(Bytes window) {
  if (Clock::now() < next_trial_ || !page_map::is_open()) return;
  std::erase_if(suspects_, [](const auto& each) { return each.first->segments.empty(); });
  Bytes size = 0, read = 0;
  for (const auto& [region, bytes] : suspects_) size += region->size(), read += bytes;
  // What fits is best read whole.
  if (read < kLeastToSuspect + (size <= window ? size : 0)) return;
  if (!std::exchange(has_measured_cluster_, true)) {
    costs_ = ReadCosts(ArrayFile::cluster_size(Arrays::instance().store.folder()));
  }
  for (const auto& region : std::views::keys(suspects_)) region->set_read_size(ReadSize::kPage);
  suspects_.clear();
  sample_.clear();
  sample_cost_ = 0;
  next_sample_ = Clock::now();
  next_trial_ = Clock::now() + kBetweenTrials;
}

void ReadSizer::sample(std::span<const Arrival> arrivals) {
  if (Clock::now() < next_sample_) return;
  std::vector<const Arrival*> largest_first;
  for (const Arrival& each : arrivals) {
    if (each.segment.region->read_size != ReadSize::kHuge) largest_first.push_back(&each);
  }
  std::ranges::sort(largest_first, std::greater(), &Arrival::bytes);
  for (const Arrival* arrival : largest_first) {
    const SegmentRef& ref = arrival->segment;
    const Segment& segment = *ref.get();
    const std::pair key{ref.region.get(), ref.index};
    const auto known = sample_.find(key);
    if (known != sample_.end()) {
      known->second.arrived += arrival->bytes;
    } else if (sample_.size() < kMostSegmentsInSample || arrival == largest_first.front()) {
      sample_[key] = arrival->is_first
                         ? Sampled{ref, {}, arrival->bytes}
                         : Sampled{ref, resident_pages(segment.address, segment.span.size)};
    }
    sample_cost_ += costs_.of(arrival->bytes, ref.region->read_size);
  }
  if (sample_cost_ >= kSampleCost) judge_sample();
}

void ReadSizer::judge_sample() {
  std::map<Region*, MissSample> samples;
  for (const Sampled& each : std::views::values(sample_)) {
    const Segment* segment = each.segment.get();
    if (!segment || each.arrived == 0) continue;
    MissSample& sample = samples.try_emplace(each.segment.region.get(), costs_).first->second;
    add_misses(*segment, each.was_cached, sample);
  }
  bool has_changed = false, has_verdict = false;
  for (const auto& [region, sample] : samples) {
    if (sample.is_empty() || region->read_size == ReadSize::kHuge) continue;
    has_verdict = true;
    region->is_random = sample.cheapest() != ReadSize::kHuge;
    // Only a trial can show that smaller reads would do.
    if (sample.cheapest() <= region->read_size) continue;
    region->set_read_size(sample.cheapest());
    has_changed = true;
  }
  if (!has_verdict && sample_cost_ < 4 * kSampleCost) return;
  sample_.clear();
  sample_cost_ = 0;
  if (!has_changed) next_sample_ = Clock::now() + kBetweenSamples;
}

void ReadSizer::read_whole_what_fits(const Plan& plan) {
  auto random = Arrays::instance().regions | std::views::filter(is_in_random_use);
  in_random_use_ = 0;
  for (const auto& region : random) in_random_use_ += region->size();
  if (in_random_use_ + plan.lead > plan.window) return;
  for (const auto& region : random) {
    // Not before misses have cost as much as that will.
    if (region->cost_of_misses >= costs_.of(uncached_bytes(*region), ReadSize::kHuge)) {
      region->set_read_size(ReadSize::kHuge);
    }
  }
}

void ReadSizer::put_small_reads_in_force() {
  slow_to_come_ = 0;
  CopyHints hints;
  for (const auto& region : Arrays::instance().regions) {
    if (region->read_size == ReadSize::kHuge) continue;
    has_just_changed_ |= region->advise_reads();
    slow_to_come_ += uncached_bytes(*region);
    for (const Segment& each : region->segments) {
      if (each.is_in_file() && !each.is_full()) hints.add(each.address, each.span.size);
    }
  }
  hints.put_in_force();
}

}  // namespace oversub::host
