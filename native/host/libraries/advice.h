#pragma once

#include "base/message.h"

// Names what holds memory that cannot move, by the pages that it has in RAM, and gives its own
// cure. Takes no lock and allocates nothing.
namespace oversub::host {

// Starts to follow the program's mappings, and its files in RAM.
void watch_libraries();

// Tells the budget's other processes which library holds most here. Takes about 1 ms for each GiB.
void publish_largest_library();

struct LibraryAdvice {
  // Lines, each after a newline, or "".
  Message text{"%s", ""};
  // What they account for.
  Bytes explained = 0;
};

// For all of the budget's processes.
LibraryAdvice advise_on_libraries();

}  // namespace oversub::host
