#pragma once

#include <span>
#include <string>
#include <unordered_map>

#include "entry/replay/machine.h"
#include "intercept/call.h"

namespace oversub::replay {

// The program could not have gone on under these budgets.
struct Refusal {
  std::string reason;
  Bytes oversized = 0;  // What one operation needed at once, if that was the reason.
};

// Stands in for the traced program: it makes that program's calls to the hook and the pager.
// oversub/tools/tune/script.py writes the steps, and says what their numbers mean.
class Player {
 public:
  explicit Player(Pager& pager);

  // Throws Refusal.
  void play(char letter, std::span<const std::int64_t> numbers);

 private:
  void allocate(std::int64_t name, Bytes size, bool counted);
  void free(std::int64_t name, bool in_order);
  void launch(std::span<const std::int64_t> numbers);
  void copy(CUdeviceptr target, CUdeviceptr source, Bytes size);
  void fill(CUdeviceptr target, Bytes size);
  void wait(std::uint64_t work);
  template <class Issue>
  void make_call(Issue issue);
  // Zero for the program's host memory.
  CUdeviceptr address_of(std::int64_t name, Bytes offset) const;

  Pager& pager_;
  Call& call_ = Call::current();
  Handlers handlers_;
  std::unordered_map<std::int64_t, CUdeviceptr> allocations_;
  std::vector<std::uint64_t> queued_after_{0};  // For each piece of work so far.
};

}  // namespace oversub::replay
