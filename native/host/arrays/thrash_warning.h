#pragma once

#include "base/bytes.h"
#include "base/clock.h"

// Warns when host arrays thrash. None of this allocates or takes a lock.
namespace oversub::host {

// For the thread that sends host arrays to the disk, each time that it has.
void note_host_eviction(Bytes bytes);
void set_host_patience(Duration patience);

}  // namespace oversub::host
