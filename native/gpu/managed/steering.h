#pragma once

#include <map>
#include <ranges>
#include <span>

#include "gpu/managed/piece.h"
#include "gpu/pager/pager.h"

namespace oversub::managed {

// Decides where managed memory should be. Pure: uses in, plans out. It takes each plan that it
// returns to be carried out. Not thread-safe.
//
// Left alone, the driver evicts what came longest ago, which in a loop is what is needed next.
class Steering {
 public:
  // What one call names. By address, since another thread may free it meanwhile.
  struct Wants {
    std::uint64_t call = 0;
    std::vector<CUdeviceptr> dense;
    std::vector<CUdeviceptr> sparse;  // Cheaper to reach over the bus.
    Bytes absent = 0;                 // Dense, and not on the GPU.
  };

  void set_capacity(Bytes capacity);
  Bytes capacity() const { return capacity_; }
  Bytes allocated() const { return allocated_; }
  Bytes on_device() const { return on_device_; }
  Bytes room() const { return excess(capacity_, on_device_); }

  void add(Extent allocation, Bytes piece_size);
  void remove(CUdeviceptr base);
  // The allocation that `address` is in, or else just past.
  std::optional<Extent> allocation_at(CUdeviceptr address) const;
  // The pieces that overlap a range.
  auto pieces_of(Extent range) {
    auto first = pieces_.upper_bound(range.address);
    if (first != pieces_.begin() && std::prev(first)->second.extent.end() > range.address) --first;
    const auto last = range.size ? pieces_.lower_bound(range.end()) : first;
    return std::ranges::subrange(first, last) | std::views::values;
  }

  // One call of the program.
  Wants observe(std::span<const Operand> operands);
  // A request that is no use, and so teaches the forecast nothing.
  Wants ask(Extent range);
  bool must_evict(const Wants& wants) const;
  // Whether `look_ahead` has something to fetch. Mostly says no without looking at the pieces.
  bool should_look_ahead();

  // What fits goes to the GPU, in place of what is needed last. The rest is reached over the bus.
  Plan serve(const Wants& wants);
  // Fetches what is expected next, sparing the operands of `call` and later ones.
  Plan look_ahead(std::uint64_t call);
  // Fetches as much of a new allocation as there is room for. With `for_good`, the rest stays on
  // the host.
  Plan fill(Extent range, bool for_good);
  Plan expel(Extent range);
  // Evicts down to the capacity.
  Plan shrink();

  // Holds what is on the GPU there, as far as that leaves room for other work.
  void keep(Extent range);
  void unkeep(Extent range);

 private:
  struct Block {
    Bytes size;
    Bytes touched = 0;  // By sparse uses, since it was last worth fetching.
  };
  struct Ranked {
    Bytes distance;
    Piece* piece;
  };

  bool is_dense(const Operand& operand);
  // Those on the host that are expected next, the nearest first.
  std::vector<Ranked> due();
  // Those on the GPU that may leave it, the best last.
  std::vector<Ranked> victims(std::uint64_t spared_from);
  // Evicts victims, none nearer than `nearest`, until `size` more fits. If it cannot, evicts none.
  bool make_room(Plan& plan, std::vector<Ranked>& victims, Bytes size, Bytes nearest);
  void send(Plan& plan, Piece& piece, Tier to);
  void leave_on_host(Plan& plan, Piece& piece);

  std::map<CUdeviceptr, Block> blocks_;
  std::map<CUdeviceptr, Piece> pieces_;
  Forecaster forecaster_;
  Bytes capacity_ = 0;
  Bytes allocated_ = 0;
  Bytes on_device_ = 0;
  Bytes on_host_ = 0;
  Bytes kept_ = 0;
  Bytes named_since_look_ = 0;
  std::uint64_t calls_ = 0;
};

}  // namespace oversub::managed
