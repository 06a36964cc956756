#pragma once

#include <algorithm>

#include "base/bytes.h"

// How processes divide what can move. Arithmetic only.
namespace oversub {

// The most that we may take of `pool` under max-min fairness: each of the others gets all that it
// asks for, or as much as we do. `for_each_demand(visit)` calls `visit(Bytes)` for each.
template <class ForEach>
Bytes max_min_share(Bytes pool, ForEach for_each_demand) {
  Bytes level = 0;
  // Stopping early errs on the side of taking less.
  for (int round = 0; round < 16; ++round) {
    Bytes met = 0, unmet = 1;
    for_each_demand([&](Bytes demand) { demand <= level ? met += demand : ++unmet; });
    const Bytes next = excess(pool, met) / unmet;
    if (next <= level) break;
    level = next;
    if (unmet == 1) break;
  }
  return level;
}

// The same, except that the data of the idle is cold: beyond an eighth of an even share, they get
// only what the busy leave. `for_each_demand` calls `visit(Bytes, bool is_busy)` for each of the
// `others`.
template <class ForEach>
Bytes fair_share(Bytes pool, bool is_busy, int others, ForEach for_each_demand) {
  const Bytes kept_when_idle = pool / 8 / (others + 1);
  if (is_busy) {
    return max_min_share(pool, [&](auto visit) {
      for_each_demand([&](Bytes demand, bool busy) {
        visit(busy ? demand : std::min(demand, kept_when_idle));
      });
    });
  }
  Bytes left = pool;
  for_each_demand([&](Bytes demand, bool busy) { left = excess(left, busy ? demand : 0); });
  return std::max(kept_when_idle, max_min_share(left, [&](auto visit) {
                    for_each_demand([&](Bytes demand, bool busy) { visit(busy ? 0 : demand); });
                  }));
}

}  // namespace oversub
