#pragma once

#include "common/bytes.h"

// Keeps `Ledger::host.observed` current from a native thread, which runs while C code holds the
// GIL.
namespace oversub::host {

void start_watchdog();
void stop_watchdog();

void set_host_limit(Bytes limit);
// What the program's child processes hold; the governor finds it.
void set_children(Bytes bytes);

struct Holdings {
  Bytes anonymous = 0;  // of this process and its children, in RAM or swap; not the pager's
  Bytes swapped = 0;
};

// Takes a fresh reading.
Holdings observe();

}  // namespace oversub::host
