#pragma once

#include "common/bytes.h"

namespace oversub {

// Call before allocating host memory that is not charged, such as a framework's pinned buffer, with
// no lock held that the pager needs. Climbs the ladder, waits for as long as that frees memory, and
// says whether `bytes` more now fit in the host budget.
[[nodiscard]] bool make_host_room(Bytes bytes);

// Call before the driver pins memory of the program's own (cuMemHostRegister), with no lock held
// that the pager needs. A host array there stays in RAM from now on. False if it does not fit.
[[nodiscard]] bool prepare_to_pin(const void* start, Bytes size);

}  // namespace oversub
