#pragma once

#include <algorithm>
#include <bit>

#include "base/bytes.h"
#include "budget/other_processes.h"

// How the host budget is divided. Arithmetic only.
namespace oversub::host {

// The process at one moment.
struct State {
  Bytes limit = 0;
  Bytes slack = 0;
  Bytes held = 0;    // by all processes, but for `chunks` and what is in a file
  Bytes others = 0;  // the part of `held` that other processes hold, their chunks too
  Bytes swapped = 0;
  Bytes chunks = 0;  // this process's GPU pager's
  Bytes cached = 0;  // pages of this process's file-backed arrays
  // Since a fork: the parts of `cached`, and of those arrays, that another process counts.
  Bytes cached_by_others = 0;
  Bytes in_files_of_others = 0;
  // Pages of its arrays that are not in RAM, and that could come in huge pages.
  Bytes quick_to_come = 0;
  Bytes file_pages = 0;      // mapped, of those arrays and of other files
  Bytes movable_held = 0;    // the part of its own `held` that could go to a file
  Bytes granted_window = 0;  // while it has a turn, to stop it thrashing
  bool has_files = false;
  bool is_busy = true;

  OtherProcesses other_processes;
  Bytes due = 0;       // the others' fair part of what the plan divides
  Bytes promised = 0;  // room that is free, but theirs

  Bytes own_held() const { return held - others; }
  Bytes stuck() const { return held + chunks; }
  Bytes used() const { return stuck() + cached + other_processes.cached; }
  Bytes room() const { return excess(limit, used()); }
  Bytes own_room() const { return excess(room(), promised); }
};

struct Plan {
  // An array is born as ordinary memory if `held` then stays under this.
  Bytes birth_share;
  // When `held` passes this, ordinary arrays move to a file.
  Bytes keep_share;
  // Pages of file-backed arrays are evicted down to this.
  Bytes window;
  Bytes least_window;
  // The part of the window that GPU chunks cannot take.
  Bytes streaming;
  // How far the program may outrun either of those before it is paused.
  Bytes lead;
  // What several threads can touch between outrunning the plan and being paused.
  Bytes braking;
};

inline Bytes segment_size(Bytes limit) {
  return std::bit_floor(std::clamp(limit / 64, 2 * kMiB, 32 * kMiB));
}

inline Bytes margin_of(Bytes limit) { return std::clamp(limit / 8, 16 * kMiB, 512 * kMiB); }

inline Bytes braking_of(Bytes limit) {
  return std::max(margin_of(limit) / 2, std::min(limit / 6, 48 * kMiB));
}

// Threads fill a file's huge pages faster than a small budget's braking allows for.
inline Bytes more_braking_of(Bytes limit) {
  return excess(std::min(limit / 4, 256 * kMiB), braking_of(limit));
}

// Libraries are not in the budget, but they are in the RSS by which people judge it.
inline Bytes code_of(const State& state) {
  return std::min({excess(state.file_pages, state.cached), state.limit / 8, 256 * kMiB});
}

inline Bytes spare_lead_of(Bytes limit) { return margin_of(limit) * 3 / 8; }

// The window gets the part of the reserves that quick pages cannot need. With few of those, the
// room that is left for code does for braking, and a short lead is enough.
inline Bytes unneeded_reserve(const State& state) {
  if (state.other_processes.exists || !state.has_files) return 0;
  return excess(more_braking_of(state.limit) + std::min(code_of(state), braking_of(state.limit)) +
                    spare_lead_of(state.limit),
                state.quick_to_come);
}

// What is left to divide, among all processes.
inline Bytes usable_part(const State& state) {
  return excess(state.limit, state.slack + margin_of(state.limit) / 2 + braking_of(state.limit) +
                                 code_of(state));
}

// The least limit under which all of that would stay in RAM too, as a round figure.
inline Bytes limit_to_hold(State state, Bytes in_files) {
  const Bytes needed = state.stuck() + in_files;
  const Bytes step = std::bit_floor(std::max(needed / 64, kMiB));
  state.has_files = true;
  state.quick_to_come = 0;
  for (state.limit = round_up(needed, step);; state.limit += step) {
    state.slack = state.limit / 32;
    const Bytes reserve = std::min(margin_of(state.limit), more_braking_of(state.limit));
    const Bytes unneeded = unneeded_reserve(state);
    const Bytes room = unneeded > 0 ? usable_part(state) + unneeded - more_braking_of(state.limit)
                                    : excess(usable_part(state), reserve);
    if (room >= needed) return state.limit;
  }
}

// The window that is left if all ordinary arrays move, and the other processes only stream.
inline Bytes largest_window(const State& state) {
  const OtherProcesses& others = state.other_processes;
  const Bytes fixed =
      excess(state.stuck(), state.movable_held + others.movable_held) + others.cached_by_stopped;
  const Bytes for_others = margin_of(state.limit) / (1 + others.streaming) * others.streaming;
  return excess(usable_part(state) + unneeded_reserve(state),
                fixed + for_others + more_braking_of(state.limit));
}

// Ordinary memory comes first, then GPU chunks, then the window: each pushes the next to the disk,
// except that the window always has enough to stream through, and what it has been granted. Other
// processes get their due before any of them, and nothing grows into room that they have yet to
// give up.
inline Plan plan_for(const State& state) {
  const OtherProcesses& others = state.other_processes;
  const Bytes ways = 1 + others.streaming;
  const Bytes margin = margin_of(state.limit), streaming = margin / ways;
  // Ordinary arrays make room for a granted window, and GPU chunks do not.
  const Bytes granted = state.granted_window > 0 ? state.granted_window + state.chunks : 0;
  const Bytes usable = usable_part(state);
  const Bytes spare =
      excess(usable, state.own_held() + std::max(state.due, others.held + others.cached));

  const Bytes more_braking = more_braking_of(state.limit), unneeded = unneeded_reserve(state);
  Bytes window = std::max(excess(spare + unneeded, state.chunks + more_braking),
                          std::min(std::max(streaming, state.granted_window), spare));
  window =
      std::min(window, excess(state.limit, state.stuck() + others.cached + state.slack * 3 / 4));
  const Bytes least_window = state.is_busy ? 4 * segment_size(state.limit / ways) : 0;
  const Bytes lead_given_up =
      unneeded > 0 ? excess(spare_lead_of(state.limit), state.quick_to_come) : 0;
  const auto share_beside = [&](Bytes taken) { return state.others + excess(usable, taken); };
  return {.birth_share = share_beside(std::max(state.due, others.held + others.coming) +
                                      std::max(streaming, granted)),
          .keep_share =
              share_beside(state.due + (state.has_files ? std::max(streaming / 2, granted) : 0)),
          .window = std::max(window, least_window),
          .least_window = least_window,
          .streaming = streaming,
          .lead = std::max(excess(streaming / 2, lead_given_up), 4 * kMiB),
          .braking = braking_of(state.limit)};
}

}  // namespace oversub::host
