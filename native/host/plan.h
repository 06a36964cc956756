#pragma once

#include <algorithm>
#include <bit>

#include "common/bytes.h"

// How the host budget is divided. Arithmetic only.
namespace oversub::host {

// The process at one moment.
struct State {
  Bytes limit = 0;
  Bytes slack = 0;
  Bytes held = 0;    // by the process tree, and not in any file
  Bytes others = 0;  // the part of `held` that other processes hold
  Bytes swapped = 0;
  Bytes chunks = 0;      // the GPU pager's
  Bytes cached = 0;      // pages of file-backed arrays
  Bytes file_pages = 0;  // mapped, of those arrays and of other files
  bool has_files = false;
  bool is_forked = false;

  Bytes used() const { return held + chunks + cached; }
  Bytes room() const { return excess(limit, used()); }
};

struct Plan {
  // An array is born as ordinary memory if `held` then stays under this.
  Bytes birth_share;
  // When `held` passes this, ordinary arrays move to a file.
  Bytes keep_share;
  // Pages of file-backed arrays are evicted down to this.
  Bytes window;
  // The part of the window that GPU chunks cannot take.
  Bytes streaming;
  // How far the program may outrun either of those before it is paused.
  Bytes lead;
};

inline Bytes segment_size(Bytes limit) {
  return std::bit_floor(std::clamp(limit / 64, 2 * kMiB, 32 * kMiB));
}

// Ordinary memory comes first, then GPU chunks, then the window: each pushes the next to the disk,
// except that the window always has enough to stream through.
inline Plan plan_for(const State& state) {
  const Bytes margin = std::clamp(state.limit / 8, 16 * kMiB, 512 * kMiB);
  const Bytes streaming = state.is_forked ? margin / 2 : margin;
  // Libraries are not in the budget, but they are in the RSS by which people judge it.
  const Bytes code =
      std::min({excess(state.file_pages, state.cached), state.limit / 8, 256 * kMiB});
  const Bytes lead = margin / 2;
  // What several threads can touch between outrunning the plan and being paused.
  const Bytes braking = std::max(lead, std::min(state.limit / 6, 48 * kMiB));
  const Bytes usable = excess(state.limit, state.slack + lead + braking + code);
  const Bytes spare = excess(usable, state.held);

  Bytes window = std::max(excess(spare, state.chunks), std::min(streaming, spare));
  window = std::min(window, excess(state.limit, state.held + state.chunks + state.slack * 3 / 4));
  if (state.is_forked) window = std::min(window, streaming);
  return {.birth_share = excess(usable, streaming),
          .keep_share = excess(usable, state.has_files ? streaming / 2 : 0),
          .window = std::max(window, 4 * segment_size(state.limit)),
          .streaming = streaming,
          .lead = lead};
}

}  // namespace oversub::host
