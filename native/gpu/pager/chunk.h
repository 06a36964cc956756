#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "gpu/pager/address_space.h"
#include "gpu/pager/digest.h"
#include "gpu/pager/fences.h"
#include "gpu/tiers/frames.h"
#include "gpu/tiers/spill_file.h"
#include "policy/forecast.h"

// All of this is guarded by the pager's lock. While a chunk is `moving`, its storage belongs to the
// move: anyone may read those fields, and nobody changes them.
namespace oversub {

struct Allocation;

enum class Hint : std::uint8_t { kNone, kFetch, kExpel };

// The unit that moves: a fixed range of the program's addresses, and the bytes behind it.
struct Chunk {
  // Code that takes the address of a temporary, lets go of it and only then launches is wrong, but
  // it works under a pool. So a freed block stays intact through this many calls.
  static constexpr std::uint64_t kCallsOfGrace = 2;
  static constexpr std::uint64_t kLaterScan = ~std::uint64_t{0};

  Allocation* owner = nullptr;
  CUdeviceptr address = 0;
  Bytes size = 0;

  // Storage. `home` has the current bytes (none before first use). Slower tiers may keep an older
  // copy, whose digest tells whether it is still good. The one in host memory is called the shadow.
  Tier home = Tier::kNone;
  Tier heading = Tier::kNone;  // Where a move is taking it; otherwise `home`.
  bool mapped = false;         // The home frame is at `address`.
  bool moving = false;
  bool in_transit = false;  // Its move can no longer be cancelled.
  bool rewritten = false;   // It had changed when it last left the GPU.
  FramePtr device;
  FramePtr host;
  SpillFile::Blocks blocks;
  std::optional<Digest> host_digest;
  std::optional<Digest> spill_digest;
  std::optional<Digest> last_digest;
  std::list<Chunk*>::iterator shadow_entry;

  // Use.
  int pins = 0;   // Calls that have entered the driver and not yet left it.
  int keeps = 0;  // Reasons that it must never move.
  FenceSet fences;
  std::uint64_t named_by = 0;    // The latest call that named it.
  std::uint64_t wanted_by = 0;   // The planning pass in which a waiting call needs it ...
  Tier wanted_in = Tier::kNone;  // ... in this tier.
  std::uint64_t dead_from = 0;   // The call from which its contents do not matter; 0 if they do.
  bool fetched_early = false;    // Prefetched, and not named since.
  Hint hint = Hint::kNone;
  Bytes hinted_at = 0;  // In the forecaster's time.
  UseHistory history;
  // A kernel may have stored its address, so it stays mapped until this scan has ended.
  std::uint64_t awaits_scan = 0;
  std::uint64_t read_by_scan = 0;

  // Whatever was guessed or hinted before a use is void.
  void note_use() {
    dead_from = 0;
    hint = Hint::kNone;
    fetched_early = false;
  }
  // Whether these contents are better written over the old ones, where they differ, than whole.
  bool is_mostly_in_file(const Digest& contents) const {
    return spill_digest && contents.is_mostly_like(*spill_digest);
  }
  bool is_dead_by(std::uint64_t call) const { return dead_from != 0 && call >= dead_from; }
  bool idle() const { return !moving && pins == 0 && fences.passed(); }
  bool reachable() const { return mapped && !moving; }
  bool is_resident() const { return home == Tier::kDevice && reachable(); }
  Frame& home_frame() const { return *(home == Tier::kDevice ? device : host); }
};

struct Allocation : std::enable_shared_from_this<Allocation> {
  CUdeviceptr base = 0;
  Bytes requested = 0;
  Bytes size = 0;      // Whole granules.
  Extent addresses{};  // With the gaps around it.
  std::vector<Chunk> chunks;

  bool is_ordered = false;  // It was allocated in stream order.
  bool freed = false;
  bool reaped = false;  // Its memory has gone back.
  // A graph replays without the pool knowing, so the pool cannot say that this is dead.
  bool in_graph = false;
  bool pooled = false;  // It lies unused in a framework's pool.
  // For a segment whose pool reports every block: the bytes of it that are in use.
  std::optional<Bytes> handed_out;
  bool held = false;         // Something outside the hook's sight uses it, so it never moves.
  bool shared = false;       // Another process may have its frames.
  std::uint64_t ticket = 0;  // From when it was made, or a pool last handed it out.
  // Its sparse uses since it was last considered for paging in.
  struct SparseUse {
    std::uint64_t first_call = 0;
    int uses = 0;
    Bytes touched = 0;
  } sparse_use;

  // The chunks that overlap a range which begins inside this allocation, or just past it.
  std::span<Chunk> overlapping(CUdeviceptr address, Bytes length) {
    const Bytes offset = address - base;
    if (offset >= size || length == 0) return {};
    const Bytes last = offset + std::min(length, size - offset) - 1;
    const Bytes stride = chunks.front().size;
    return std::span(chunks).subspan(offset / stride, last / stride - offset / stride + 1);
  }
};

}  // namespace oversub
