#pragma once

#include <optional>
#include <string_view>

#include "base/clock.h"
#include "budget/ledger.h"

// How one user's processes divide a GPU. Those of one budget divide its device budget, and all of
// them divide the card. A GPU is known by the 16 bytes of its UUID, since its number differs.
namespace oversub {

struct GpuRoster;

// What is left free for what the driver allocates out of our sight: code, stacks and graphs. It
// goes by `reach`, what other programs leave of the card, so that it is never a large part of that.
constexpr Bytes automatic_headroom(Bytes total, Bytes reach) {
  return std::max(reach / 64, std::min(total / 8, 256 * kMiB));
}

// One pager's part. It sets the limit of `account`, and checks each charge against the other
// processes of the budget. Call it under the pager's lock; it never blocks.
class GpuShare final : Account::Overseer {
 public:
  struct Load {
    Bytes allocated;
    Bytes unmovable;
    std::uint64_t calls;
    bool is_waiting;
  };

  struct Card {
    Bytes total;
    Bytes reach;                    // what we hold, and what is free
    std::optional<Bytes> headroom;  // automatic unless given
    Bytes budget;
  };

  GpuShare(std::string_view uuid, Account& account);
  ~GpuShare();
  GpuShare(const GpuShare&) = delete;
  GpuShare& operator=(const GpuShare&) = delete;

  // The device budget that the budget's processes have agreed on, if any.
  static std::optional<Bytes> agreed_budget(Bytes total);

  // Whether `divide` has news to act on. Cheap.
  bool is_out_of_date(const Load&);
  // Has no news for so long, while the pager keeps to a lower limit of its own.
  void keep_limit_for(Duration time) { quiet_until_ = Clock::now() + time; }
  // Call it twice a second at least. Returns whether it is the budget that binds, and not the card.
  bool divide(const Card&, const Load&);

  // Whether another process has yet to give up GPU or host memory that is ours by right.
  bool is_owed_memory() const;

 private:
  bool approve(Bytes held) override;
  void note(Bytes held) override;
  bool is_busy(const Load&);
  bool is_stuck(Bytes share);

  GpuRoster* const roster_;  // Null if the GPU cannot be shared.
  Account& account_;
  std::atomic<Bytes> budget_{~Bytes{0}};
  std::atomic<bool> was_refused_{false};
  bool is_owed_ = false;
  std::uint32_t changes_ = 0;
  Instant quiet_until_;
  Load seen_{};
  Instant busy_at_ = Clock::now();
  Bytes held_before_ = 0;
  Instant gave_at_ = Clock::now();
};

// For as long as this lives, the others leave room on the GPU for a context. It waits for them.
class RoomForContext {
 public:
  explicit RoomForContext(std::string_view uuid);
  ~RoomForContext();
  RoomForContext(const RoomForContext&) = delete;
  RoomForContext& operator=(const RoomForContext&) = delete;

 private:
  GpuRoster* const roster_;
};

}  // namespace oversub
