#include "gpu/pager/mover.h"

#include "base/observers.h"

namespace oversub {
namespace {

// Remaps wait for a piece of a copy to the host, and the link idles between two pieces.
constexpr Bytes kOutboundPiece = 64 * kMiB;

auto timed(Duration& total, auto work) {
  const struct Timer {
    ~Timer() { total += since(start); }
    Duration& total;
    Instant start = Clock::now();
  } timer{total};
  return work();
}

// The copy is over when this returns, even if waiting for it failed.
void copy(CUdeviceptr to, CUdeviceptr from, Bytes size, CUstream stream, CUevent done) {
  OVERSUB_CU(cuMemcpyDtoDAsync, to, from, size, stream);
  try {
    OVERSUB_CU(cuEventRecord, done, stream);
    OVERSUB_CU(cuEventSynchronize, done);
  } catch (const DriverError&) {
    driver().cuStreamSynchronize(stream);
    throw;
  }
}

// Makes the frame's memory, if it has none yet.
void make(Move& move, Frame& frame) {
  timed(frame.tier() == Tier::kHost ? move.pinning : move.remapping, [&] { frame.allocate(); });
}

// A host frame as the CPU sees it. One of the driver's is mapped only for the length of one read
// or write, because it shows in RSS meanwhile.
class CpuView {
 public:
  CpuView(const Gpu& gpu, Frame& frame) : counted_(frame.size()), pages_(frame.pinned_pages()) {
    if (!pages_) window_.emplace(gpu, frame.memory(), frame.size(), Window::User::kCpu);
  }

  std::byte* data() const {
    return pages_ ? pages_->data() : reinterpret_cast<std::byte*>(window_->address());
  }

 private:
  struct Counted {
    explicit Counted(Bytes bytes) : size(bytes) { Ledger::instance().host_cpu_mapped += size; }
    ~Counted() { Ledger::instance().host_cpu_mapped -= size; }
    Bytes size;
  } counted_;
  const PinnedPages* pages_;
  std::optional<Window> window_;
};

std::optional<Route> route_of(Action action) {
  switch (action) {
    case Action::kPageIn:
      return Route::kToDevice;
    case Action::kPageOut:
      return Route::kToHost;
    case Action::kSpillOut:
      return Route::kToSpill;
    case Action::kSpillIn:
      return Route::kFromSpill;
    default:
      return std::nullopt;
  }
}

}  // namespace

Mover::Mover(const Gpu& gpu, SpillFile& spill, int slots)
    : gpu_(gpu), spill_(spill), digester_(slots), slots_(slots) {}

void Mover::run(Move& move, int slot) {
  if (!observers().is_tracing()) return carry_out(move, slot);
  const Instant start = Clock::now();
  carry_out(move, slot);
  if (!move.error.empty()) return;
  observers().moved({route_of(move.action), gpu_.device(), move.chunk->address, move.chunk->size,
                     move.copied > 0, start, move.transfer_start, move.transfer_end, move.remapping,
                     move.pinning});
}

void Mover::carry_out(Move& move, int slot) {
  move.mapped = move.chunk->mapped;
  try {
    switch (move.action) {
      case Action::kBack:
        return map(move, *move.target);
      case Action::kMap:
        return map(move, move.chunk->home_frame());
      case Action::kUnmap:
      case Action::kDrop:
        return unmap(move);
      case Action::kPageIn:
        return page_in(move, slot);
      case Action::kPageOut:
        return page_out(move, slot);
      case Action::kSpillOut:
        return spill_out(move, slot);
      case Action::kSpillIn:
        return spill_in(move, slot);
    }
  } catch (const DriverError& error) {
    move.error = error.what();
    move.out_of_memory = error.status == CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    move.error = error.what();
  }
}

void Mover::unmap(Move& move) {
  if (move.mapped)
    timed(move.remapping, [&] { gpu_.unmap(move.chunk->address, move.chunk->size); });
  move.mapped = false;
}

void Mover::map(Move& move, Frame& frame) {
  make(move, frame);
  timed(move.remapping, [&] { gpu_.map(move.chunk->address, frame.size(), frame.handle()); });
  move.mapped = true;
}

CUdeviceptr Mover::window(Move& move, Frame& frame) {
  make(move, frame);
  return timed(move.remapping, [&] { return frame.window(); });
}

Digest Mover::digest(Move& move, Frame& frame, int slot) {
  return digester_.digest(slot, window(move, frame), frame.size(), slots_[slot].digested.get());
}

void Mover::copy_in(Move& move, CUdeviceptr to, CUdeviceptr from, int slot) {
  const Instant issued = Clock::now();
  copy(to, from, move.chunk->size, inbound_.get(), slots_[slot].copied.get());
  move.copied = move.chunk->size;
  move.transfer_end = Clock::now();
  move.transfer_start =
      std::clamp(last_arrival_.exchange(move.transfer_end), issued, move.transfer_end);
}

void Mover::copy_out(Move& move, CUdeviceptr to, CUdeviceptr from) {
  std::unique_lock lock(outbound_mutex_);
  move.copied = move.chunk->size;
  for (Bytes done = 0; done < move.chunk->size; done += kOutboundPiece) {
    const RemapQueue::Copying turn(gpu_.remaps());
    if (done == 0) move.transfer_start = Clock::now();
    copy(to + done, from + done, std::min(kOutboundPiece, move.chunk->size - done), outbound_.get(),
         piece_copied_.get());
    move.transfer_end = Clock::now();
    // The next mover wakes up while this one makes the remaps.
    if (done + kOutboundPiece >= move.chunk->size) lock.unlock();
  }
}

void Mover::page_in(Move& move, int slot) {
  const CUdeviceptr to = window(move, *move.target);  // It may fail, so the chunk is still mapped.
  unmap(move);
  copy_in(move, to, window(move, *move.chunk->host), slot);
  map(move, *move.target);
}

void Mover::page_out(Move& move, int slot) {
  const Chunk& chunk = *move.chunk;
  // Slow for a new frame, so the chunk stays mapped meanwhile.
  const CUdeviceptr to = window(move, move.target ? *move.target : *chunk.host);
  unmap(move);
  move.digest = digest(move, *chunk.device, slot);
  if (move.target || move.digest != chunk.host_digest) copy_out(move, to, chunk.device->window());
}

void Mover::spill_out(Move& move, int slot) {
  const Chunk& chunk = *move.chunk;
  unmap(move);
  move.digest = chunk.host_digest ? *chunk.host_digest : digest(move, *chunk.host, slot);
  if (move.digest == chunk.spill_digest) return;

  if (chunk.blocks.empty()) move.blocks = spill_.take(chunk.size);
  const std::vector<Span> changes =
      chunk.is_mostly_in_file(*move.digest)
          ? move.digest->changes_since(*chunk.spill_digest, chunk.size)
          : std::vector{Span{0, chunk.size}};
  for (const Span& change : changes) move.copied += change.size;
  const CpuView view(gpu_, *chunk.host);
  const auto kind = changes.size() > 1 ? DiskThrottle::kSmallWrites : DiskThrottle::kWrite;
  const DiskThrottle::Permit permit(disk_, kind, move.copied);
  move.transfer_start = Clock::now();
  spill_.write(chunk.blocks.empty() ? move.blocks : chunk.blocks, view.data(), changes);
  move.transfer_end = Clock::now();
}

void Mover::spill_in(Move& move, int slot) {
  const Chunk& chunk = *move.chunk;
  make(move, *move.target);
  {
    const CpuView view(gpu_, *move.target);
    const DiskThrottle::Permit permit(disk_, DiskThrottle::kRead, chunk.size);
    move.transfer_start = Clock::now();
    spill_.read(chunk.blocks, view.data());
    move.transfer_end = Clock::now();
  }
  move.copied = chunk.size;
  move.digest = digest(move, *move.target, slot);
  if (move.digest != chunk.spill_digest) {
    throw std::runtime_error("the spill file in " + spill_.folder() +
                             " gave back other bytes than were written");
  }
}

}  // namespace oversub
