#pragma once

#include "driver/handles.h"
#include "gpu/pager/digester.h"
#include "gpu/pager/disk_throttle.h"
#include "gpu/pager/move.h"

namespace oversub {

// Carries out moves, start to end, on the calling thread. Several threads call it at once, each
// with a slot of its own, and that is what keeps the bus and the disk busy in both directions.
//
// A chunk always leaves the program's address before its bytes are read, and returns only after
// they are complete. So a pointer that the hook missed can fault, but cannot see or lose a byte.
class Mover {
 public:
  Mover(const Gpu& gpu, SpillFile& spill, int slots);

  // Never throws: a failure is left in `move.error`.
  void run(Move& move, int slot);

 private:
  struct Slot {
    Event copied = make_event(CU_EVENT_BLOCKING_SYNC);
    Event digested = make_event(CU_EVENT_BLOCKING_SYNC);
  };

  void carry_out(Move& move, int slot);
  void unmap(Move& move);
  void map(Move& move, Frame& frame);
  CUdeviceptr window(Move& move, Frame& frame);
  void copy_in(Move& move, CUdeviceptr to, CUdeviceptr from, int slot);
  void copy_out(Move& move, CUdeviceptr to, CUdeviceptr from);
  Digest digest(Move& move, Frame& frame, int slot);
  void page_in(Move& move, int slot);
  void page_out(Move& move, int slot);
  void spill_out(Move& move, int slot);
  void spill_in(Move& move, int slot);

  const Gpu& gpu_;
  SpillFile& spill_;
  Stream inbound_ = make_stream();
  std::atomic<Instant> last_arrival_{};
  std::mutex outbound_mutex_;
  Stream outbound_ = make_stream();
  // Waited for by spinning: the link is idle until the next piece is issued.
  Event piece_copied_ = make_event();
  DiskThrottle disk_;
  Digester digester_;
  std::vector<Slot> slots_;
};

}  // namespace oversub
