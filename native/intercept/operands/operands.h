#pragma once

#include <optional>
#include <vector>

#include "gpu/pager/pager.h"
#include "intercept/operands/copy_extents.h"
#include "intercept/operands/kernels.h"

namespace oversub {

// Marks the operands that this kernel can use only a little of.
void choose_uses(std::span<Operand> operands, const KernelTraits& kernel);

// Works out which of our memory a call touches. One for each thread.
class Operands {
 public:
  // `pager` is that of the GPU which the call runs on. Its operands may be on any.
  void begin(Pager& pager);

  // Exactly these bytes, if they are ours.
  void add_range(Extent range);
  // What the target of this copy becomes, if its source is a table. Its ranges are added apart.
  void add_copy(CopyExtents copy) { copies_.push_back(copy); }
  // A launch: whatever these argument words name, directly or through tables.
  std::vector<std::uint64_t>& words() { return words_; }
  void add_launch(const KernelTraits& kernel) { launch_ = kernel; }
  bool of_launch() const { return launch_.has_value(); }

  std::vector<Operand>& list();
  // These three are for the pager's search for tables, and come after `list`.
  const std::vector<Place>& places();
  const void* kernel() const { return launch_ ? launch_->id : nullptr; }
  std::uint64_t threads() const { return launch_ ? launch_->threads : 0; }
  std::optional<std::uint64_t> tables_version() const { return tables_version_; }
  // Adds to the list what tables that have been found since lead to.
  void follow_tables();
  // No GPU's search covers another's memory, so a launch on both is taken to have stored pointers.
  void link_across_gpus();
  void copy_tables() const;
  // In place of `list`, while everything is on the GPU.
  void note_fast_use() const;

  // In allocations that these ranges touch, this thread's launches use only these ranges. With
  // `since`, the ranges are all the large operands that the operation had at that ticket.
  void declare(std::vector<Extent> ranges, std::optional<std::uint64_t> since);
  // This thread's calls use that allocation where it lies, until another is named.
  void leave_in_place(Extent allocation) { in_place_ = allocation; }

 private:
  Operand operand(Extent range, Operand::Use use) const;
  bool is_bystander(Extent allocation) const;
  void add_allocations(std::span<const std::uint64_t> words, Operand::Use use,
                       std::vector<Operand>& operands) const;

  Pager* pager_ = nullptr;
  std::optional<KernelTraits> launch_;
  std::optional<std::uint64_t> tables_version_;  // Set once the launch's words are resolved.
  std::vector<std::uint64_t> words_;
  std::size_t direct_words_ = 0;  // The rest come from tables.
  std::vector<CopyExtents> copies_;
  std::vector<Operand> list_;
  bool has_places_ = false;
  bool has_met_places_ = false;  // Before the operands were worked out again.
  std::vector<Place> places_;
  std::vector<Extent> declared_;
  std::optional<std::uint64_t> declared_since_;
  Extent in_place_{};
};

}  // namespace oversub
