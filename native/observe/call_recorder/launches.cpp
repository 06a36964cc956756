// Records launches of kernels and graphs. A loop repeats the same few, so each is described once.
#include "base/fast_thread_local.h"
#include "gpu/pagers.h"
#include "intercept/call.h"
#include "observe/call_recorder/observers.h"
#include "observe/call_recorder/records.h"
#include "observe/call_recorder/timers.h"

namespace oversub::call_recorder {
namespace {

using hook::ObservedCall;

constexpr std::size_t kFewWords = 8;
constexpr std::size_t kMostWords = 65536;

std::uint64_t mixed(std::uint64_t hash, std::uint64_t word) {
  const __uint128_t product = __uint128_t{hash ^ word} * 0x9e3779b97f4a7c15;
  return static_cast<std::uint64_t>(product ^ product >> 64);
}

std::uint64_t number_of(const void* handle) { return reinterpret_cast<std::uint64_t>(handle); }

// The launch that this thread is in, if it is to be timed.
struct Timed {
  bool wanted = false;
  std::uint64_t kernel = 0;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  std::optional<Timers::Timer> timer;
  Instant started{};
};
OVERSUB_FAST_THREAD_LOCAL Timed t_timed;

// The shapes that the trace has. One that loses its place here is only written again.
constinit std::atomic<std::uint64_t> g_written_shapes[1 << 15];

bool is_launch(const Work& work) {
  return work.kind == Work::Kind::kKernel || work.kind == Work::Kind::kGraph;
}

void consider_timing(const ObservedCall& call, const void*) {
  const Work& work = Call::current().work;
  if (!is_launch(work)) return;
  const std::uint64_t kernel =
      work.kind == Work::Kind::kGraph
          ? mixed(0, number_of(work.graph))
          : mixed(mixed(0, number_of(work.kernel.function)), work.kernel.blocks);
  // An event could join a graph that is being captured, or break the capture.
  if (!is_recording() || !Timers::instance().is_due(kernel) || is_anything_captured()) return;
  t_timed = {true, kernel, call.context, work.stream};
}

void start_timing() {
  Timed& timed = t_timed;
  if (!std::exchange(timed.wanted, false)) return;
  timed.timer = Timers::instance().start(timed.kernel, timed.context, timed.stream);
  if (timed.timer) timed.started = Clock::now();
}

// A kernel that reads over the bus says little about its time on the GPU.
Bytes operands_on_host(std::span<const std::uint64_t> words) {
  Pager* pager = Call::current().pager;
  if (!pager) return 0;
  std::vector<Extent> extents;
  for (const std::uint64_t word : words) {
    if (const auto whole = pager->table().extent_of(word)) extents.push_back(*whole);
  }
  return pager->footprint(extents, Tier::kHost);
}

// Its id, once the trace has it. Leaves in `words` those that were recorded.
std::uint64_t shape_of(const ObservedCall& call, const KernelTraits& traits,
                       std::vector<std::uint64_t>& words) {
  const Work& work = Call::current().work;
  Shape shape{
      .kernel = number_of(traits.id), .threads = traits.threads, .stream = number_of(work.stream)};
  shape.flags = traits.plain * Shape::kPlain | traits.single_pass * Shape::kSinglePass |
                (work.kind == Work::Kind::kGraph) * Shape::kGraph |
                traits.foreach * Shape::kForeach;
  // Large structs are full of host addresses, old and new, which would fill the trace.
  if (words.size() > kFewWords && pagers().first() && !GpuRegistry::instance().managed()) {
    std::erase_if(words, [](std::uint64_t word) { return !pagers().at(word); });
  }
  if (words.size() > kMostWords) words.resize(kMostWords);

  shape.id = mixed(mixed(number_of(call.context), shape.kernel), shape.stream);
  shape.id = mixed(mixed(shape.id, shape.threads), shape.flags);
  for (const std::uint64_t word : words) shape.id = mixed(shape.id, word);
  auto& written = g_written_shapes[shape.id % std::size(g_written_shapes)];
  if (written.load(std::memory_order_acquire) != shape.id) {
    shape.device = device_of(call.context);
    write(shape, words);
    written.store(shape.id, std::memory_order_release);
  }
  return shape.id;
}

void record_launch(const ObservedCall& call, const void*) {
  Work& work = Call::current().work;
  if (!is_launch(work)) return;
  const CUstream stream = work.stream;
  const bool ran = call.result == CUDA_SUCCESS && is_recording() && !is_captured(stream);
  std::vector<SegmentWords> segments;
  if (ran && work.kind == Work::Kind::kGraph) segments = launched_segments_of(work.graph);
  std::optional<Timers::Timer> timer;
  Duration in_driver{};
  if (Timed& timed = t_timed; timed.timer) {
    timer = std::exchange(timed.timer, std::nullopt);
    in_driver = since(timed.started);
    // Segments were launched before the timer started.
    if (!ran || !segments.empty() || !Timers::instance().stop(*timer, stream)) {
      Timers::instance().cancel(*std::exchange(timer, std::nullopt));
    }
  }
  if (!ran) return;

  for (SegmentWords& segment : segments)
    write(Launch{shape_of(call, segment.traits, segment.addresses)});
  if (!segments.empty()) return;

  // The hook has finished with these, and they outlive the thread's other variables.
  std::vector<std::uint64_t>& words = Call::current().operands.words();
  words.assign(work.words().begin(), work.words().end());
  const std::uint64_t shape = shape_of(call, work.traits(), words);
  if (!timer) return write(Launch{shape});
  write(TimedLaunch{shape, timer->number,
                    static_cast<std::uint64_t>(std::chrono::nanoseconds(in_driver).count()),
                    operands_on_host(words)});
  Timers::instance().await(*timer);
}

}  // namespace

void observe_launches() { hook::observe_work({consider_timing, record_launch, 0, start_timing}); }

}  // namespace oversub::call_recorder
