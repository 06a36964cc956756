#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "base/clock.h"
#include "observe/trace/holders.h"
#include "observe/trace/trace.h"

namespace oversub::trace {

struct Reading {
  format::Sample process{};
  std::vector<format::GpuSample> gpus;
};

// Decides what goes into a file of bounded size. Events get most of the room, and stop when it is
// used. Names, messages and history each have their own share, and history thins out so that its
// share lasts. The state, which is rewritten in place, stays exact. Not thread-safe.
class Journal {
 public:
  // Frames that are ready for the file.
  struct Batch {
    explicit Batch(Bytes limit);

    Frame summary, events, state;
    format::Progress progress{};
    std::uint64_t event_count = 0;
    std::uint64_t time = 0;
  };

  Journal(Bytes limit, Instant zero);
  // For a forked child, which goes on using its parent's names and sites.
  void inherit(const Journal& parent);

  void describe(std::string_view key, std::string_view value);
  Name name(std::string_view text);
  Site site(Name file, std::uint32_t line, Name function, Site caller);
  // These two allocate nothing.
  void message(Level level, std::string_view text, Site site);
  void fate(const format::Fate& fate);
  void breakdown(int device, std::span<const Part> parts);
  // Returns its time.
  Instant block(format::Kind kind, const Block& block);
  // Returns what is now live of its kind of memory.
  Bytes sampled(format::Kind kind, const Block& block);
  void stall(const format::Stall& stall);
  void event(std::uint8_t kind, format::Piece head, format::Piece rest = {});
  void sample(const Reading& reading, bool is_last);

  bool keeps_events() const { return progress_.dropped_events == 0; }
  // Whether `take` must come before anything more is added.
  bool is_full() const;
  // Allocates nothing.
  void take(Batch& batch);

 private:
  std::uint64_t now() const;
  void count(format::Kind kind, const Block& block, std::uint64_t time);
  void event_at(std::uint64_t time, std::uint8_t kind, format::Piece head, format::Piece rest);
  bool note(Bytes& room, format::Kind kind, format::Piece head, format::Piece rest = {});
  void write_reading(Frame& frame, const Reading& reading, std::uint64_t time) const;

  Instant zero_;
  Bytes room_for_names_, room_for_messages_, room_for_breakdowns_, room_for_fates_;
  Bytes room_for_history_, room_for_events_;
  Frame summary_, events_;
  std::uint64_t event_count_ = 0;
  format::Progress progress_{};

  std::map<std::string, std::string, std::less<>> facts_;
  std::map<std::string, Name, std::less<>> names_;
  std::map<std::tuple<Name, std::uint32_t, Name, Site>, Site> sites_;
  std::vector<Site> lines_{0};  // For each site, the one that is the same but for having no caller.
  Holders holders_;
  Frame latest_messages_;
  std::map<int, std::pair<std::uint64_t, std::string>> latest_breakdowns_;

  Reading latest_;
  std::optional<Reading> highest_;  // Since the last sample that was written.
  std::uint64_t sample_period_, next_sample_ = 0;
  Bytes history_step_, history_in_step_ = 0;
};

}  // namespace oversub::trace
