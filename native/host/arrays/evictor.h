#pragma once

#include <cstdint>

// The thread that keeps host arrays within the plan: it moves ordinary ones to files, and writes
// and drops the pages of those. None of these functions blocks or allocates, except the first two.
namespace oversub::host {

bool start_evictor();
// For a thread that has been given a large block, which it could fill sooner than it can be paused.
void await_window();
void wake_evictor();

struct EvictorStatus {
  // False while the last attempt has failed, and before the thread has started.
  bool can_evict;
  bool can_move;
  // Changes for as long as it is getting somewhere, or is waiting for the disk.
  std::uint64_t progress;
};

EvictorStatus evictor_status();

// Marks a wait that needs nothing from the program's threads, so they can stay paused through it.
class DiskWork {
 public:
  DiskWork();
  ~DiskWork();
  DiskWork(const DiskWork&) = delete;
  DiskWork& operator=(const DiskWork&) = delete;
};

}  // namespace oversub::host
