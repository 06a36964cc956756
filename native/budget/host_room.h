#pragma once

#include <functional>

#include "base/bytes.h"

namespace oversub {

// Call before allocating host memory that is not charged, with no lock held that the pager needs.
// Climbs the ladder, waits for as long as that frees memory, and says whether `bytes` more now fit
// in the host budget.
[[nodiscard]] bool make_host_room(Bytes bytes);
// The same, until `take` says that it has the room.
[[nodiscard]] bool wait_for_host_room(Bytes bytes, const std::function<bool()>& take);

}  // namespace oversub
