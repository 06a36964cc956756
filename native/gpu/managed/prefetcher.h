#pragma once

#include "driver/handles.h"
#include "gpu/managed/piece.h"
#include "gpu/pager/pager.h"

namespace oversub::managed {

// Turns plans into prefetches and advice. Its stream never waits for one of the program's, so the
// program's may wait for it with no risk of deadlock. Not thread-safe.
class Courier {
 public:
  // For the current context.
  explicit Courier(CUdevice device);

  // Advice takes effect at once, so the kernels that use what leaves should have finished.
  void carry_out(const Plan& plan);
  void advise(Piece& piece, Advice advice);
  void recall(const Piece& piece);
  void finish();

  bool has_arrived(std::uint64_t batch) const { return batch <= arrived_; }
  // Null if `batch` has arrived, or else an event that passes once it has.
  CUevent arrival_of(std::uint64_t batch);
  // What was asked for. Faults move more, and the driver does not report that.
  const Traffic& traffic() const { return traffic_; }

 private:
  void evict(Piece& piece);
  std::optional<std::size_t> take_fingerprint(Extent extent);

  const CUdevice device_;
  Stream moves_ = make_stream();
  Stream sampling_ = make_stream();
  Event latest_ = make_event();
  PinnedBuffer sample_;
  std::uint64_t batches_ = 0;
  std::uint64_t arrived_ = 0;
  Traffic traffic_;
};

}  // namespace oversub::managed
