#pragma once

#include <array>
#include <deque>
#include <list>
#include <set>
#include <string>

#include "base/clock.h"
#include "gpu/pager/link_speed.h"
#include "gpu/pager/move.h"
#include "gpu/pager/table.h"

namespace oversub {

// Moves that compete for the same link.
enum class Lane : std::uint8_t { kRemap, kInbound, kOutbound, kDiskWrite, kDiskRead };

// Enough moves in each lane that one is on the link while the others map, unmap and wake up.
inline constexpr std::array<int, 5> kLaneDepth = {3, 6, 6, 3, 4};
// On the bus, one large copy, and enough behind it to cover a hash and a remap.
inline constexpr Bytes kLargeCopy = 64 * kMiB;
inline constexpr Duration kTimeToPrepare = 600us;
// On the disk, two large ones and one that is ready. Each holds RAM that could have held data.
inline constexpr Bytes kEnoughOnTheDisk = 192 * kMiB;
inline constexpr int kMaxMoves = 22;

struct Traffic {
  Bytes to_device = 0;
  Bytes to_host = 0;
  Bytes to_spill = 0;
  Bytes from_spill = 0;
};

// The books of the three tiers: where each chunk is, which moves are under way, and what they will
// free. It decides nothing and never waits for the GPU. Guarded by the pager's lock.
class Residence {
 public:
  Residence(Table& table, const Gpu& gpu, Account& device_account, Account& host_account,
            SpillFile& spill);

  FramePool& pool(Tier tier) { return tier == Tier::kDevice ? device_ : host_; }
  const FramePool& pool(Tier tier) const { return tier == Tier::kDevice ? device_ : host_; }

  // What `claim` can find in a memory tier now, and what moves under way will add to that.
  Bytes available(Tier tier) const;
  Bytes being_freed(Tier tier) const { return being_freed_[index(tier)]; }
  // Frames are being destroyed (+1), or have been (-1).
  void expect_refund(Tier tier, Bytes bytes, int sign) {
    being_freed_[index(tier)] += sign * bytes;
  }
  // A frame for `size` bytes, at the cost of shadows if need be, or null.
  FramePtr claim(Tier tier, Bytes size);
  // Whether one of this size is there for the taking, with no pinning and no good copy lost.
  bool has_spare_host_frame(Bytes size) const;
  void drop_shadows(Bytes bytes);
  // Finds space in the file for `chunk`, at the cost of other chunks' old copies if need be.
  bool find_spill_room(const Chunk& chunk);

  bool file_is_failing() const { return Clock::now() < reopens_[index(Lane::kDiskWrite)]; }
  bool is_open(Lane lane) const;
  void start(Action action, Chunk& chunk, FramePtr target = nullptr);
  std::size_t queued() const { return queue_.size(); }
  Move next();
  void finish(Move& move);

  // A chunk enters with no storage, or with a frame that is already mapped.
  void enter(Chunk& chunk, FramePtr mapped_frame);
  // Takes back all the storage of a chunk that is not mapped.
  void clear(Chunk& chunk);
  void leave(Chunk& chunk);

  Bytes bytes_in(Tier tier) const { return homed_[index(tier)]; }
  Bytes shadow_bytes() const { return shadow_bytes_; }
  Bytes allocated() const { return allocated_; }
  int moves_under_way() const;
  int moves_in(Lane lane) const { return in_lane_[index(lane)]; }
  std::uint64_t moves_done() const { return moves_done_; }
  Instant last_transfer() const { return last_transfer_; }
  const Traffic& traffic() const { return traffic_; }
  const LinkSpeed& inbound() const { return inbound_; }
  const LinkSpeed& outbound() const { return outbound_; }
  const std::string& last_error() const { return last_error_; }

 private:
  template <class Enum>
  static std::size_t index(Enum value) {
    return static_cast<std::size_t>(value);
  }

  void count_in_flight(const Move& move, int sign);
  void commit(Move& move);
  void abandon(Move& move);
  void set_home(Chunk& chunk, Tier tier);
  void add_shadow(Chunk& chunk);
  void unlist_shadow(Chunk& chunk);
  FramePtr take_host_frame(Chunk& chunk);
  FramePtr take_shadow(Bytes size, bool only_stale);
  void drop_file_copy(Chunk& chunk);

  Table& table_;
  const bool maps_host_;
  FramePool device_;
  FramePool host_;
  SpillFile& spill_;

  std::list<Chunk*> shadows_;  // Oldest first: those have proved to stay on the GPU.
  std::multiset<Bytes> sizes_of_stale_shadows_;
  Bytes shadow_bytes_ = 0;
  Bytes spill_promised_ = 0;
  Bytes allocated_ = 0;
  std::array<Bytes, 4> homed_{};
  std::array<Bytes, 4> being_freed_{};
  static inline std::array<std::atomic<bool>, 4> announced_{};  // For all GPUs.

  std::deque<Move> queue_;
  std::array<int, kLaneDepth.size()> in_lane_{};
  std::array<Bytes, kLaneDepth.size()> bytes_in_lane_{};
  std::multiset<Bytes> sizes_inbound_;
  std::array<Instant, kLaneDepth.size()> reopens_{};
  std::uint64_t moves_done_ = 0;
  Instant last_transfer_{};
  Traffic traffic_;
  LinkSpeed inbound_;
  LinkSpeed outbound_;
  std::string last_error_;
  std::set<std::string> alerted_;  // After a fault, every move fails, each in its own way.
};

}  // namespace oversub
