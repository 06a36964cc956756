#include "host/arrays/file_migrator.h"

#include <cerrno>
#include <cstring>
#include <thread>

#include "base/notice.h"
#include "base/proc_file.h"
#include "host/arrays/arrays.h"
#include "host/arrays/async_io.h"
#include "host/arrays/evictor.h"
#include "host/watchdog/gauge.h"

namespace oversub::host {
namespace {

using Mode = Segment::Mode;

constexpr auto kLongestWaitForIo = 1s;
// About what is copied in that time. With thousands of threads, a stop is worth a longer copy.
constexpr Bytes kBytesPerMicrosecondOfStopping = 1 * kKiB;

enum class Obstacle { kNone, kPins, kIo, kThread };
constinit std::atomic<Obstacle> g_obstacle{Obstacle::kNone};
constinit std::atomic<pid_t> g_unheld_thread{0};

bool await_io(const Mappings& mappings) {
  // What did not end last time may be a wait for a socket, which no pause will see the end of.
  const Duration patience = g_obstacle == Obstacle::kIo ? Duration(20ms) : kLongestWaitForIo;
  for (const Instant start = Clock::now(); may_have_io_in_flight(mappings);) {
    if (since(start) > patience) return false;
    std::this_thread::sleep_for(200us);
  }
  return true;
}

}  // namespace

bool FileMigrator::move(Bytes bytes) {
  if (may_have_unknown_pins()) return g_obstacle = Obstacle::kPins, false;
  const Arrays::Lock lock;
  if (Arrays::instance().mlocks_under_way > 0) return true;
  Mappings mappings;
  wanted_ = std::max<Bytes>(
      bytes, std::min(time_to_stop_ / 1us * kBytesPerMicrosecondOfStopping, 8 * bytes));
  choose(mappings);
  const bool moved = !moves_.empty() && carry_out(mappings);
  moves_.clear();
  return moved;
}

void FileMigrator::choose(const Mappings& mappings) {
  Arrays& arrays = Arrays::instance();
  moves_.clear();
  arrays.forget_what_is_gone(mappings);
  // A table of zeros with few pages touched has little to give.
  for (const bool of_zeros : {false, true}) {
    for (const auto& region : arrays.regions) {
      if (region->is_sparse == of_zeros) choose_from(region, mappings);
    }
    if (of_zeros || wanted_ == 0) return;
    arrays.recount_untouched(Arrays::Zeros::kAll);
    while (wanted_ > 0) {
      const auto region = arrays.adopt_fullest();
      if (!region) break;
      choose_from(region, mappings);
    }
  }
}

void FileMigrator::choose_from(const std::shared_ptr<Region>& region, const Mappings& mappings) {
  const std::size_t count = region->segments.size();
  const std::size_t first = moved_last_.region == region ? moved_last_.index : 0;
  std::optional<std::size_t> last_filled;
  for (std::size_t step = 0; step < count && wanted_ > 0; ++step) {
    const SegmentRef ref{region, (first + step) % count};
    Segment& segment = *ref.get();
    if (segment.mode == Mode::kShared) continue;
    const bool to_own_extent = segment.extent->is_writable();
    const Bytes movable = segment.movable_bytes(mappings, to_own_extent).value_or(0);
    if (movable == 0) continue;
    auto to = to_own_extent ? segment.extent : Arrays::instance().store.reserve(segment.span.size);
    if (!to) return;
    moves_.push_back({&segment, segment.extent, std::move(to)});
    wanted_ = excess(wanted_, std::max(movable, segment.span.size / 8));
    moved_last_ = ref;
    if (segment.mode == Mode::kAnonymous && 2 * movable > segment.span.size)
      last_filled = ref.index;
  }
  if (!last_filled) return;
  if (std::exchange(region->is_sparse, false)) Arrays::instance().note_filled_zeros(region->size());
  add_untouched_after(*region, *last_filled, mappings);
}

// An array that is being filled goes on in its file, where nothing has to be copied or stopped.
void FileMigrator::add_untouched_after(Region& region, std::size_t index,
                                       const Mappings& mappings) {
  Bytes allowance = 0;
  for (Segment& segment : region.segments) {
    const bool is_ahead = &segment > &region.segments[index];
    const bool is_untouched =
        segment.mode == Mode::kAnonymous && segment.movable_bytes(mappings, true) == Bytes{0};
    if (!is_untouched) allowance += 4 * segment.span.size;
    if (!is_untouched || !is_ahead) continue;
    if (allowance < segment.span.size || !segment.extent->is_writable()) return;
    allowance -= segment.span.size;
    moves_.push_back({&segment, segment.extent, segment.extent});
  }
}

bool FileMigrator::carry_out(Mappings& mappings) {
  Obstacle obstacle = Obstacle::kNone;
  bool moved = false;
  int error = 0;
  {
    const DiskWork work;
    const Instant start = Clock::now();
    const StoppedWorld world;
    time_to_stop_ = world ? since(start) : 0s;
    g_unheld_thread = world.unheld_thread();
    // Nothing that was seen before the threads were held can be relied on.
    if (!world) {
      obstacle = Obstacle::kThread;
    } else if (!mappings.refresh()) {
      return false;
    } else if (may_have_unknown_pins()) {
      obstacle = Obstacle::kPins;
    } else if (!await_io(mappings)) {
      obstacle = Obstacle::kIo;
    }
    for (Move& move : moves_) {
      Segment& segment = *move.segment;
      if (obstacle != Obstacle::kNone) break;
      if (world.has_stack_in(segment.address, segment.span.size)) continue;
      if (segment.move_to_file(move.to, mappings, Arrays::instance().advice, world)) {
        moved = true;
      } else {
        error = errno;
      }
    }
  }
  g_obstacle = obstacle;
  if (error && !std::exchange(explained_, true)) {
    alert(Message("cannot move a host array to the spill file (%s); it stays in RAM, intact",
                  std::strerror(error)));
  }
  return moved;
}

bool arrays_seem_able_to_move() {
  return g_obstacle == Obstacle::kNone && !may_have_unknown_pins() && !locks_new_mappings();
}

Message what_keeps_arrays_in_ram() {
  if (const Bytes locked = read_memory_status().locked; locked >= kMiB) {
    return Message("; what it has locked with mlock or mlockall (%s of addresses) cannot move",
                   format_bytes(locked).c_str());
  }
  switch (g_obstacle) {
    case Obstacle::kPins:
      return Message("; its arrays cannot move while a device or io_uring has pages pinned");
    case Obstacle::kIo:
      return Message(
          "; its arrays cannot move while it may have asynchronous I/O in flight, or has buffers "
          "registered with io_uring");
    case Obstacle::kThread:
      return Message("; its arrays cannot move while thread %d is in a call that cannot be paused",
                     g_unheld_thread.load());
    default:
      return Message("%s", "");
  }
}

}  // namespace oversub::host
