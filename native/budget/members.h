#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "base/bytes.h"

namespace oversub {

// A process that counts against the budget. Pages that several share are divided among them.
struct Member {
  pid_t pid;
  Bytes host;
  Bytes spill;
  bool is_self;
  // Of the descendants that do not, only the largest is listed.
  bool runs_oversub;
};

// Largest first, as of each one's last reading. Empty if this process has joined no budget.
std::vector<Member> budget_members();

// The same, for the one other process that holds most. Allocates nothing; `pid` is 0 if none.
Member largest_other_member();

// The same for all members of one budget, and empty if it has no file. Takes no lock.
const std::string& budget_path();

}  // namespace oversub
