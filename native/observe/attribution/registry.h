#pragma once

#include <cuda.h>

#include <deque>
#include <optional>
#include <string_view>

#include "base/bytes.h"
#include "observe/attribution/sites.h"

// Who holds what on the GPUs: the driver's allocations, and the blocks that pools cut from them.
// Thread-safe.
namespace oversub::attribution {

enum class Pool : std::uint8_t { kNone, kCupy, kTorch };

struct Allocation {
  enum class Kind : std::uint8_t {
    kPlain,    // The driver's own, or paged.
    kOrdered,  // From a stream-ordered pool.
    kManaged,  // The program asked for managed memory.
    kHandle,   // A CUDA array, or memory that the program maps. Its address is made up.
  };

  CUdeviceptr address;
  Bytes size;
  int device;
  CUcontext context;
  Kind kind;
  Pool pool;
  std::string_view library;
  const Site* site;

  // If the pool's blocks in it are recorded: how much they take.
  std::optional<Bytes> in_blocks = std::nullopt;
};

void add_allocation(const Allocation& allocation);
void remove_allocation(CUdeviceptr address);
void remove_allocations_of(CUcontext context);

// Both pools keep smaller blocks in segments of their own. Recording those would show in the time
// of tiny operations, so a segment then stands for its blocks, at the line that made the pool grow.
inline constexpr Bytes kSmallestTorchBlock = kMiB + 1;
inline constexpr Bytes kSmallestCupyBlock = 2 * kMiB;
// Whether the small ones are recorded all the same, as they are while tracing or observing.
bool records_every_block();

// Returns a ticket. With it, `remove_block` does nothing if the block has been handed out again.
std::uint64_t add_block(Pool pool, int device, CUdeviceptr address, Bytes size);
void remove_block(CUdeviceptr address, std::optional<std::uint64_t> ticket = std::nullopt);

// The pool's own figure for all its blocks, if it has one that is current.
void set_pool_use(Pool pool, int device, std::optional<Bytes> used);
// PyTorch's report of a block that it handed out, or took back.
void note_torch_block(CUdeviceptr address, std::int64_t change, Bytes used, int device);

bool has_allocated_in_order();

// While only observing, `note` is called before memory is freed at a new peak of what is live.
void before_leaving_peak(void (*note)());
// Calls it now, if this is such a peak.
void note_possible_peak();

// While one lives, this thread's allocations are segments of CuPy's pool.
class InCupyPool {
 public:
  InCupyPool();
  ~InCupyPool();
  InCupyPool(const InCupyPool&) = delete;
  static bool active();
};

struct Holding : Allocation {
  Bytes live;     // The part that is not a pool's cache.
  bool is_exact;  // Otherwise `live` is a share of the pool's figure, or all of it.
};
std::deque<Holding> holdings();

struct Holder {
  int device;  // Negative for the host.
  std::string what;
  const Site* site;
  Bytes size;
  std::uint64_t count;
};
// One for each line and kind, in no order.
std::deque<Holder> gpu_holders();

}  // namespace oversub::attribution
