#pragma once

#include <optional>

#include "budget/host_claim.h"

// Locking or pinning a range fills it in one call, during which the thread cannot be paused. Call
// these without the lock of the arrays.
namespace oversub::host {

// The RAM that this would take: for pages of arrays that are in files, and for untouched ones.
Bytes bytes_to_fill(char* start, Bytes size);

// False if that does not fit. A small range needs no claim.
[[nodiscard]] bool claim_room_to_fill(char* start, Bytes size, std::optional<HostClaim>& claim);

}  // namespace oversub::host
