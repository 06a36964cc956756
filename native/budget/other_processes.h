#pragma once

#include <cstdint>

#include "base/bytes.h"

// Adds up the slots of a budget. Thread-safe; takes no lock and allocates nothing.
namespace oversub {

// All the other processes of the budget, with shared pages counted once.
struct OtherProcesses {
  bool exists = false;
  int members = 0, busy = 0, streaming = 0;
  int helpers = 0;  // at work, with no data of a GPU's; all unmanaged children count as one

  Bytes held = 0;  // neither chunks nor in any file
  Bytes swapped = 0;
  Bytes chunks = 0;
  Bytes charged_to_cgroup = 0;  // a part of `chunks`
  Bytes cached = 0;
  Bytes cached_by_stopped = 0;  // the part that those hold which do not answer
  Bytes spill = 0;
  Bytes still_to_pin = 0;

  // Of those that answer.
  Bytes movable = 0;
  Bytes movable_held = 0;
  Bytes coming = 0;
  Bytes behind = 0;
  Bytes wanted = 0;
  Bytes granted_windows = 0;
  Bytes blame = 0;  // the greatest
  bool is_ending = false;
  std::uint64_t progress = 0;

  // What counts against the budget of this process's own `held`.
  Bytes own_held = 0;

  Bytes total() const { return held + chunks + cached; }
};

// For a process in a budget, once it has brought its own slot up to date.
OtherProcesses survey_others();

// How much of `total` the others are entitled to, if `own_fixed` of ours cannot move.
Bytes due_to_others(const OtherProcesses&, Bytes total, Bytes own_fixed, bool as_busy);

// The machine's shared memory, in use by anyone.
Bytes machine_shared_memory();

}  // namespace oversub
