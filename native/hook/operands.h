#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "hook/holds.h"
#include "hook/kernels.h"
#include "pager/pager.h"

namespace oversub {

// Marks the operands that this kernel can use only a little of.
void choose_uses(std::span<Operand> operands, const KernelTraits& kernel);

// Works out which of our memory a call touches. One for each thread, which it remembers for.
class Operands {
 public:
  // `pager` is that of the GPU which the call runs on. Its operands may be on any.
  void begin(Pager& pager);

  // Exactly these bytes, if they are ours.
  void add_range(Extent range);
  // A launch: whatever these argument words name, directly, through tables, or through the
  // thread's recent launches.
  std::vector<std::uint64_t>& words() { return words_; }
  void add_launch(const KernelTraits& kernel) { launch_ = kernel; }
  bool of_launch() const { return launch_.has_value(); }

  const std::vector<Operand>& list();
  // A block that its pool has declared dead is not so any more, if the call itself names it.
  void revive_pooled_blocks() const;
  // In place of `list` while everything is on the GPU. The words are looked at only if that
  // changes within the next few launches.
  void put_off();

  // In allocations that these ranges touch, this thread's launches use only these ranges. With
  // `since`, the ranges are all the large operands that the operation had at that ticket.
  void declare(std::vector<Extent> ranges, std::optional<std::uint64_t> since);

 private:
  struct Launch {
    std::vector<std::uint64_t> words;
    KernelTraits kernel;
  };

  void change_gpu(Pager& pager);
  void catch_up();
  bool is_bystander(Extent allocation) const;
  void resolve(std::vector<std::uint64_t>& words, const KernelTraits& kernel,
               std::vector<Operand>& operands);
  void add_allocations(std::span<const std::uint64_t> words, Operand::Use use,
                       std::vector<Operand>& operands) const;

  Pager* pager_ = nullptr;
  std::optional<KernelTraits> launch_;
  bool resolved_ = false;
  std::vector<std::uint64_t> words_;
  std::vector<Operand> list_;
  std::vector<Extent> declared_;
  std::optional<std::uint64_t> declared_since_;
  Holds holds_;
  CUdevice device_ = 0;
  std::map<CUdevice, Holds> holds_elsewhere_;     // From this thread's launches on other GPUs.
  std::array<Launch, Holds::kLaunches> put_off_;  // A ring.
  std::uint64_t put_off_count_ = 0;
};

}  // namespace oversub
