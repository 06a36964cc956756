#pragma once

#include "common/bytes.h"
#include "common/clock.h"

// The process's one warning of thrashing. None of this allocates or takes a lock.
namespace oversub::insight {

// True for the first caller only.
bool claim_thrash_warning();

// For the thread that sends host arrays to the disk, each time that it has.
void note_host_eviction(Bytes bytes);
void set_host_patience(Duration patience);

}  // namespace oversub::insight
