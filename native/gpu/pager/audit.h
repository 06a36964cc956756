#pragma once

#include "gpu/pager/allocator.h"

namespace oversub {

// The first broken invariant, or "" if all hold.
std::string audit(const Tiers& tiers, const Chunks& chunks, const TableSearch& search,
                  const Allocator& allocator);

}  // namespace oversub
