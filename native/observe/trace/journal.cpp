#include "observe/trace/journal.h"

#include <algorithm>
#include <utility>

#include "observe/trace/file.h"

namespace oversub::trace {
namespace {

using format::bytes_of;
using format::text_of;

constexpr std::size_t kLargestEvent = kMiB + sizeof(format::Record);
constexpr std::size_t kLargestNote = 256 * kKiB;  // A sample in which every holder has changed.
constexpr std::size_t kLongestText = 8 * kKiB;
constexpr std::size_t kSummaryCapacity = 4 * kLargestNote;
constexpr std::size_t kEventCapacity = 2 * kLargestEvent;

constexpr std::uint64_t kFirstSamplePeriod = 10'000'000;
// The period doubles with each of this many equal parts of the history's share: enough for months.
constexpr int kDoublings = 22;

// Each record may turn out to need a frame of its own.
Bytes cost_of(std::size_t record_size, const Frame& frame) {
  return record_size + (frame.empty() ? sizeof(format::Frame) : 0);
}

format::Owner owner_of(const Block& block) {
  return {block.site, static_cast<std::uint8_t>(block.memory), block.pooled,
          static_cast<std::int16_t>(block.device)};
}

void keep_highest(Reading& reading, const Reading& earlier) {
  format::Sample& now = reading.process;
  if (earlier.process.host > now.host) {
    now.host = earlier.process.host;
    now.host_chunks = earlier.process.host_chunks;
    now.host_others = earlier.process.host_others;
  }
  now.swap = std::max(now.swap, earlier.process.swap);
  now.spill = std::max(now.spill, earlier.process.spill);
  now.budget_to_hold_all = std::max(now.budget_to_hold_all, earlier.process.budget_to_hold_all);
  for (format::GpuSample& gpu : reading.gpus) {
    const auto same = std::ranges::find(earlier.gpus, gpu.device, &format::GpuSample::device);
    if (same != earlier.gpus.end()) gpu.used = std::max(gpu.used, same->used);
  }
}

}  // namespace

Journal::Batch::Batch(Bytes limit)
    : summary(format::Content::kSummary, kSummaryCapacity),
      events(format::Content::kEvents, kEventCapacity),
      state(format::Content::kState, File::slot_size(limit)) {}

Journal::Journal(Bytes limit, Instant zero)
    : zero_(zero),
      room_for_names_(std::min(limit / 8, 8 * kMiB)),
      room_for_messages_(std::min(limit / 32, kMiB)),
      room_for_breakdowns_(room_for_messages_),
      room_for_fates_(std::min(limit / 128, kMiB)),
      room_for_history_(std::min(limit / 4, 16 * kMiB)),
      room_for_events_(limit - File::log_start(limit) - room_for_names_ - room_for_messages_ -
                       room_for_breakdowns_ - room_for_fates_ - room_for_history_),
      summary_(format::Content::kSummary, kSummaryCapacity),
      events_(format::Content::kEvents, kEventCapacity),
      holders_(File::slot_size(limit) * 5 / 9 / (sizeof(format::Record) + sizeof(format::Holder))),
      latest_messages_(format::Content::kState, 2 * kLongestText),
      sample_period_(kFirstSamplePeriod),
      history_step_(room_for_history_ / kDoublings) {}

void Journal::inherit(const Journal& parent) {
  for (const auto& [key, value] : parent.facts_) describe(key, value);
  names_ = parent.names_;
  sites_ = parent.sites_;
  lines_ = parent.lines_;
  for (const auto& [key, id] : sites_) {
    const auto [file, line, function, caller] = key;
    note(room_for_names_, format::kSite, bytes_of(format::Site{id, file, line, function, caller}));
  }
  for (const auto& [text, id] : names_) {
    note(room_for_names_, format::kName, bytes_of(id), text_of(text));
  }
}

std::uint64_t Journal::now() const { return std::chrono::nanoseconds(since(zero_)).count(); }

bool Journal::is_full() const {
  return summary_.room() < kLargestNote || events_.room() < kLargestEvent;
}

bool Journal::note(Bytes& room, format::Kind kind, format::Piece head, format::Piece rest) {
  const Bytes cost = cost_of(Frame::size_of(head, rest), summary_);
  const bool kept = cost <= room && summary_.add(kind, now(), head, rest);
  if (kept) room -= cost;
  if (!kept && kind != format::kBreakdown) ++progress_.dropped_notes;
  return kept;
}

void Journal::describe(std::string_view key, std::string_view value) {
  value = value.substr(0, kLongestText);
  const auto [fact, is_new] = facts_.try_emplace(std::string(key), value);
  if (!is_new && std::exchange(fact->second, value) == value) return;
  note(room_for_names_, format::kFact, text_of({fact->first.c_str(), key.size() + 1}),
       text_of(value));
}

Name Journal::name(std::string_view text) {
  text = text.substr(0, kLongestText);
  if (const auto known = names_.find(text); known != names_.end()) return known->second;
  const Name id = names_.size() + 1;
  if (!note(room_for_names_, format::kName, bytes_of(id), text_of(text))) return 0;
  names_.emplace(text, id);
  return id;
}

Site Journal::site(Name file, std::uint32_t line, Name function, Site caller) {
  const std::tuple key(file, line, function, caller);
  if (const auto known = sites_.find(key); known != sites_.end()) return known->second;
  const Site bare = caller ? site(file, line, function, 0) : 0;
  const format::Site made{static_cast<Site>(lines_.size()), file, line, function, caller};
  if (!note(room_for_names_, format::kSite, bytes_of(made))) return bare;
  lines_.push_back(caller ? bare : made.id);
  return sites_[key] = made.id;
}

void Journal::message(Level level, std::string_view text, Site site) {
  const format::Message head{static_cast<std::uint32_t>(level), site};
  const format::Piece rest = text_of(text.substr(0, kLongestText));
  const std::uint64_t time = now();
  // The last words matter most, so they are in the state too, under the same time.
  if (Frame::size_of(bytes_of(head), rest) > latest_messages_.room()) latest_messages_.clear();
  latest_messages_.add(format::kMessage, time, bytes_of(head), rest);
  const Bytes cost = cost_of(Frame::size_of(bytes_of(head), rest), summary_);
  if (cost <= room_for_messages_ && summary_.add(format::kMessage, time, bytes_of(head), rest)) {
    room_for_messages_ -= cost;
  } else {
    ++progress_.dropped_notes;
  }
}

void Journal::fate(const format::Fate& fate) {
  note(room_for_fates_, format::kFate, bytes_of(fate));
}

void Journal::breakdown(int device, std::span<const Part> parts) {
  std::string payload;
  const auto append = [&](format::Piece piece) {
    payload.append(reinterpret_cast<const char*>(piece.data()), piece.size());
  };
  append(bytes_of(std::int32_t{device}));
  for (const Part& part : parts) {
    if (payload.size() > kLongestText) break;
    const std::string_view label = part.label.substr(0, 256), detail = part.detail.substr(0, kKiB);
    append(bytes_of(format::Part{part.size, static_cast<std::uint8_t>(part.basis),
                                 static_cast<std::uint16_t>(label.size()),
                                 static_cast<std::uint16_t>(detail.size())}));
    payload.append(label).append(detail);
  }
  auto& [time, latest] = latest_breakdowns_[device];
  time = now();
  if (payload == latest) return;
  latest = std::move(payload);
  note(room_for_breakdowns_, format::kBreakdown, text_of(latest));
}

void Journal::count(format::Kind kind, const Block& block, std::uint64_t time) {
  const Site line = block.site < lines_.size() ? lines_[block.site] : 0;
  kind == format::kAllocated
      ? holders_.add(owner_of(block), line, block.size, block.stands_for, time)
      : holders_.remove(owner_of(block), line, block.size, block.stands_for);
}

Bytes Journal::sampled(format::Kind kind, const Block& block) {
  count(kind, block, now());
  return holders_.live(owner_of(block).memory);
}

Instant Journal::block(format::Kind kind, const Block& block) {
  const std::uint64_t time = now();
  count(kind, block, time);
  event_at(time, kind, bytes_of(format::Block{owner_of(block), block.address, block.size}), {});
  return zero_ + std::chrono::nanoseconds(time);
}

void Journal::stall(const format::Stall& stall) {
  ++progress_.stalls;
  progress_.longest_stall = std::max(progress_.longest_stall, stall.duration);
  event(format::kStalled, bytes_of(stall));
}

void Journal::event(std::uint8_t kind, format::Piece head, format::Piece rest) {
  event_at(now(), kind, head, rest);
}

void Journal::event_at(std::uint64_t time, std::uint8_t kind, format::Piece head,
                       format::Piece rest) {
  const Bytes cost = cost_of(Frame::size_of(head, rest), events_);
  if (keeps_events() && cost <= room_for_events_ && events_.add(kind, time, head, rest)) {
    room_for_events_ -= cost;
    ++event_count_;
  } else if (progress_.dropped_events++ == 0) {
    progress_.events_until = time;
  }
}

void Journal::write_reading(Frame& frame, const Reading& reading, std::uint64_t time) const {
  frame.add(format::kSample, time, bytes_of(reading.process));
  for (const auto& gpu : reading.gpus) frame.add(format::kGpuSample, time, bytes_of(gpu));
}

void Journal::sample(const Reading& reading, bool is_last) {
  latest_ = reading;
  if (const auto earlier = std::exchange(highest_, reading)) keep_highest(*highest_, *earlier);
  const std::uint64_t time = now();
  if (time < next_sample_ && !is_last) return;

  // The last step is left over, for a sample whose size is not known beforehand.
  if (room_for_history_ < history_step_) return;
  const std::size_t before = summary_.empty() ? 0 : summary_.size();
  write_reading(summary_, *std::exchange(highest_, std::nullopt), time);
  holders_.write_changes(summary_, time);
  const Bytes cost = summary_.size() - before;
  room_for_history_ = excess(room_for_history_, cost);
  if ((history_in_step_ += cost) >= history_step_) {
    history_in_step_ -= history_step_;
    sample_period_ *= 2;
  }
  next_sample_ = time + sample_period_ - kFirstSamplePeriod / 2;
}

void Journal::take(Batch& batch) {
  batch.summary.clear();
  batch.events.clear();
  std::swap(batch.summary, summary_);
  std::swap(batch.events, events_);
  batch.event_count = std::exchange(event_count_, 0);
  batch.progress = progress_;
  batch.progress.dropped_notes += holders_.has_overflowed();
  batch.time = now();

  Frame& state = batch.state;
  state.clear();
  write_reading(state, highest_ ? *highest_ : latest_, batch.time);
  holders_.write_totals(state, batch.time);
  state.add(latest_messages_);
  for (const auto& [device, latest] : latest_breakdowns_) {
    const format::Piece payload = text_of(latest.second);
    // The writer has yet to add its progress.
    if (Frame::size_of(payload) + kKiB > state.room()) break;
    state.add(format::kBreakdown, latest.first, payload);
  }
}

}  // namespace oversub::trace
