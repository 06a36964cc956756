#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.h"
#include "base/clock.h"
#include "base/observers.h"

// Records this process's trace (docs/traces.md). Every call is thread-safe, does nothing while no
// trace is being written, and takes no lock but the trace's own. Only starting throws.
namespace oversub::trace {

extern std::atomic<bool> g_on;

// Ask before working out a record's arguments.
inline bool on() { return g_on.load(std::memory_order_relaxed); }

inline constexpr Bytes kSmallestLimit = kMiB;

// For a launcher, which is not traced itself: empties `path`, and makes the processes that it
// starts one run. Throws like `start`.
void begin_run(const std::string& path);
// A run's first process writes `path`, and the others write beside it. A forked child needs no
// call: it gets a file when it first has an event to record. Does nothing if already started.
// Throws std::runtime_error with a message for the user.
void start(const std::string& path, Bytes limit);
// Happens by itself at a normal exit.
void stop();
// The most that this process's file may take, or 0 if there is none.
Bytes limit();

// A fact about the whole process, such as a setting. The latest value of a key stands.
void describe(std::string_view key, std::string_view value);

// Equal arguments give equal numbers, which stay valid in a forked child. 0 is "unknown". Both
// hash their text, so remember the answer on a hot path.
using Name = std::uint32_t;
using Site = std::uint32_t;
Name name(std::string_view text);
Site site(std::string_view file, std::uint32_t line, std::string_view function, Site caller = 0);

inline constexpr int kNoDevice = -1;

enum class Memory : std::uint8_t {
  kGpu,     // In use: an array from a pool, or an allocation straight from the driver.
  kPool,    // What a pool took from the driver, if its arrays are recorded too, as kGpu.
  kPinned,  // Page-locked host memory.
  kHost,    // A host array, or a sample of small blocks.
};

struct Block {
  std::uint64_t address;
  Bytes size;
  Site site;
  Memory memory;
  int device;
  bool pooled = false;  // It lies in a kPool block.
  // If set, it is a sample that stands for this many blocks, of `size` in all. It then counts
  // among the holders, and is no event.
  std::optional<std::uint32_t> stands_for = std::nullopt;
};

void allocated(const Block& block);
// The block as it was given to `allocated`: the trace keeps totals, and no table of blocks.
void freed(const Block& block);

// Each of these has just ended.
void moved(const MoveEvent& move);
void stalled(int device, Bytes operands, Instant start, const StallCauses& causes);

enum class Level : std::uint8_t { kNotice, kAlert, kOutOfMemory };

// Is in the file on return. Allocates nothing, and gives up if the trace's lock stays held.
void message(Level level, std::string_view text, Site site = 0);

// What became of another process. Traces store these numbers.
enum class Fate : std::uint8_t { kSignalled, kExited, kKilled };

// `number` is the exit status or the signal. As safe as `message`.
void fate(int process, Fate what, int number);

struct Part {
  enum class Basis : std::uint8_t { kMeasured, kEstimated, kRemainder, kTotal };

  std::string_view label;
  Bytes size;
  Basis basis;
  std::string_view detail = {};
};

// Where one GPU's memory is just now, or with kNoDevice the host's. The latest always survives.
void breakdown(int device, std::span<const Part> parts);
// `take` should call `breakdown`. It runs on the sampler's thread about once a second, less often
// if it is slow, and at `stop`.
void on_snapshot(void (*take)());

// An event of a kind from 128 up, whose payload the caller defines. Events keep their order, and
// are never dropped from the middle: at the size limit, all later ones go. Up to 1 MiB each.
void event(std::uint8_t kind, std::span<const std::byte> head,
           std::span<const std::byte> rest = {});
// False once events are only counted.
bool keeps_events();

}  // namespace oversub::trace
