#pragma once

#include "base/bytes.h"

// What host arrays have read from the disk and written to it. Thread-safe; none of this allocates.
namespace oversub::host {

struct DiskTraffic {
  Bytes read = 0, written = 0;
};

DiskTraffic disk_traffic();
// What has been added since the last call.
DiskTraffic take_unreported_traffic();

// By the whole process, of any file.
Bytes bytes_read_by_process();

// From the evictor, which sees only the cache. That may also hold holes, clean pages and what
// a fork has read, so no more counts than Linux has charged to the process.
void note_read(Bytes at_most);
void note_written(Bytes at_most);

void forget_disk_traffic_after_fork();

}  // namespace oversub::host
