#include "hook/holds.h"

#include <algorithm>

namespace oversub {

void Holds::apply(std::vector<Operand>& operands, bool may_build_table, Bytes allowance) {
  ++launches_;
  const std::uint64_t oldest = oldest_affordable_age(allowance);
  std::erase_if(holds_, [&](const Hold& hold) {
    const bool cheap = hold.extent.size <= allowance && launches_ - hold.named_in <= oldest;
    return !cheap && launches_ > hold.firm_until;
  });
  for (const Operand& operand : operands) {
    remember(operand.extent, may_build_table ? launches_ + kLaunches : 0);
  }
  for (const Hold& hold : holds_) {
    if (hold.named_in != launches_) operands.push_back({hold.extent, Operand::Use::kHeld});
  }
}

std::uint64_t Holds::oldest_affordable_age(Bytes allowance) const {
  std::array<Bytes, kLaunches + 1> bytes_by_age{};
  for (const Hold& hold : holds_) {
    const std::uint64_t age = launches_ - hold.named_in;
    if (age <= kLaunches && hold.extent.size <= allowance) bytes_by_age[age] += hold.extent.size;
  }
  std::uint64_t oldest = 1;
  for (Bytes total = bytes_by_age[1]; oldest < kLaunches; ++oldest) {
    if ((total += bytes_by_age[oldest + 1]) > allowance) break;
  }
  return oldest;
}

void Holds::remember(Extent extent, std::uint64_t firm_until) {
  auto hold = std::ranges::lower_bound(holds_, extent, {}, &Hold::extent);
  if (hold == holds_.end() || hold->extent != extent) hold = holds_.insert(hold, {extent, 0, 0});
  hold->named_in = launches_;
  hold->firm_until = std::max(hold->firm_until, firm_until);
}

}  // namespace oversub
