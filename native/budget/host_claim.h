#pragma once

#include <cstdint>
#include <optional>

#include "base/bytes.h"

namespace oversub {

struct BudgetSeat;

// Room in the host budget for memory that the driver is about to pin. Nothing can move such memory
// and pinning takes a while, so no other thread or process may count on the room meanwhile.
class HostClaim {
 public:
  // Waits as `make_host_room` does.
  explicit HostClaim(Bytes bytes);
  HostClaim(const HostClaim&) = delete;
  // Destroy it once the memory is in RSS, or has been refused.
  ~HostClaim();

  bool is_granted() const { return is_granted_; }

 private:
  bool try_to_take();

  const Bytes bytes_;
  BudgetSeat* seat_ = nullptr;
  std::uint64_t tenant_ = 0;
  bool is_granted_ = false;
};

// What the budget's processes have pinned or claimed so far. It rises with each claim.
Bytes all_claims();

// Call before the driver pins memory of the program's own (cuMemHostRegister), with no lock held
// that the pager needs. A host array there stays in RAM from now on. If it must come back from a
// file, `claim` gets the room for that. False if it does not fit.
[[nodiscard]] bool prepare_to_pin(const void* start, Bytes size, std::optional<HostClaim>& claim);

}  // namespace oversub
