#pragma once

#include <algorithm>
#include <optional>

#include "base/bytes.h"
#include "base/clock.h"

// Tells thrashing from streaming. Pure: running totals in, a verdict out.
//
// Both wait for data most of the time. A streaming job uses what it fetches, so the link's speed is
// the best that it could do. A thrashing one fetches far more than it uses, or goes round the same
// data on the disk without end.
namespace oversub {

struct PagingTotals {
  Instant at;
  Duration stalled;
  Bytes used;  // By the program's operations, as far as can be told.
  Bytes to_device;
  Bytes from_spill;
};

struct Thrashing {
  PagingTotals since;
  bool on_disk;
  bool is_wasteful;  // It fetches far more than it uses.
};

class ThrashMeter {
 public:
  // `data` is what is live, and `in_file` the part on the disk. Nothing that lasts less than
  // `patience` is thrashing.
  std::optional<Thrashing> judge(const PagingTotals& now, Bytes data, Bytes in_file,
                                 Duration patience) {
    const auto waited_share = [&](const PagingTotals& then) {
      return seconds(now.stalled - then.stalled) / seconds(now.at - then.at);
    };
    if (!recent_ || !lasting_) recent_ = lasting_ = now;
    if (now.at - recent_->at >= patience) {
      const Bytes read = now.from_spill - recent_->from_spill;
      const Bytes fetched = std::max(read, now.to_device - recent_->to_device);
      const bool waits = waited_share(*recent_) >= 0.5;
      const bool repeats = fetched > 0 && fetched >= kPassesToJudge * data;
      if (waits && repeats && fetched >= kWasteful * (now.used - recent_->used)) {
        return Thrashing{*recent_, read >= fetched / 2, true};
      }
      if (!waits || repeats) recent_ = now;
    }
    if (now.at - lasting_->at >= patience && (in_file == 0 || waited_share(*lasting_) < 0.8)) {
      lasting_ = now;
    }
    const bool is_endless = in_file > 0 && now.at - lasting_->at >= kLongerOnDisk * patience &&
                            now.from_spill - lasting_->from_spill >= kEndlessPasses * in_file;
    return is_endless ? std::optional(Thrashing{*lasting_, true, false}) : std::nullopt;
  }

 private:
  static constexpr int kPassesToJudge = 2;
  static constexpr int kWasteful = 4;
  static constexpr int kLongerOnDisk = 12;
  static constexpr int kEndlessPasses = 32;

  std::optional<PagingTotals> recent_;
  std::optional<PagingTotals> lasting_;
};

// A process warns once. The claim is true for the first caller only.
bool claim_thrash_warning();
bool has_warned_of_thrashing();

}  // namespace oversub
