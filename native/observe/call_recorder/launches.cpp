// Records launches of kernels and graphs. A loop repeats the same few, so each is described once.
#include <unordered_map>

#include "base/fast_thread_local.h"
#include "gpu/pagers.h"
#include "intercept/call.h"
#include "intercept/operands/graph_words.h"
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

// What each graph named when it was instantiated or updated. Thread-safe, and never destroyed.
class GraphWords {
 public:
  static GraphWords& instance() {
    static GraphWords& graphs = *new GraphWords;
    return graphs;
  }

  void set(CUgraphExec graph, std::vector<std::uint64_t> words) {
    const std::lock_guard lock(mutex_);
    words_[graph] = std::move(words);
  }
  void forget(CUgraphExec graph) {
    const std::lock_guard lock(mutex_);
    words_.erase(graph);
  }
  std::vector<std::uint64_t> get(CUgraphExec graph) {
    const std::lock_guard lock(mutex_);
    const auto found = words_.find(graph);
    return found == words_.end() ? std::vector<std::uint64_t>() : found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<CUgraphExec, std::vector<std::uint64_t>> words_;
};

void consider_timing(const ObservedCall& call, std::uint64_t kernel, CUstream stream) {
  // An event could join a graph that is being captured, or break the capture.
  if (!is_recording() || !Timers::instance().is_due(kernel) || is_anything_captured()) return;
  t_timed = {true, kernel, call.context, stream_of(call, stream)};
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

// `describe(shape, words)` fills in the kernel, its threads and flags, and the words that it names.
template <class Describe>
void record_launch(const ObservedCall& call, CUstream handle, Describe describe) {
  const CUstream stream = stream_of(call, handle);
  const bool ran = call.result == CUDA_SUCCESS && is_recording() && !is_captured(stream);
  std::optional<Timers::Timer> timer;
  Duration in_driver{};
  if (Timed& timed = t_timed; timed.timer) {
    timer = std::exchange(timed.timer, std::nullopt);
    in_driver = since(timed.started);
    if (!ran || !Timers::instance().stop(*timer, stream)) {
      Timers::instance().cancel(*std::exchange(timer, std::nullopt));
    }
  }
  if (!ran) return;

  // The hook has finished with these, and they outlive the thread's other variables.
  std::vector<std::uint64_t>& words = Call::current().operands.words();
  words.clear();
  Shape shape{.stream = number_of(stream)};
  describe(shape, words);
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

  if (!timer) return write(Launch{shape.id});
  write(TimedLaunch{shape.id, timer->number,
                    static_cast<std::uint64_t>(std::chrono::nanoseconds(in_driver).count()),
                    operands_on_host(words)});
  Timers::instance().await(*timer);
}

// Where a launch's call has its grid and stream. Null if the program left that out.
template <class Params>
auto* config_of(const Params& params) {
  if constexpr (requires { params.config; }) {
    return params.config;
  } else {
    return &params;
  }
}

template <class Config>
std::uint64_t blocks_of(const Config& config) {
  return std::uint64_t{config.gridDimX} * config.gridDimY * config.gridDimZ;
}

template <class Params>
void kernel_entered(const ObservedCall& call, const void* erased) {
  const Params& params = *static_cast<const Params*>(erased);
  if (const auto* config = config_of(params)) {
    consider_timing(call, mixed(mixed(0, number_of(params.f)), blocks_of(*config)),
                    config->hStream);
  }
}

template <class Params>
void kernel_left(const ObservedCall& call, const void* erased) {
  const Params& params = *static_cast<const Params*>(erased);
  const auto* config = config_of(params);
  if (!config) return;
  record_launch(call, config->hStream, [&](Shape& shape, std::vector<std::uint64_t>& words) {
    KernelLaunch launch{params.f,
                        blocks_of(*config),
                        std::uint64_t{config->blockDimX} * config->blockDimY * config->blockDimZ,
                        config->sharedMemBytes,
                        params.kernelParams,
                        nullptr};
    if constexpr (requires { params.extra; }) launch.extra = params.extra;
    const KernelTraits traits = scan_arguments(launch, words);
    shape.kernel = number_of(params.f);
    shape.threads = traits.threads;
    shape.flags = traits.plain * Shape::kPlain | traits.single_pass * Shape::kSinglePass;
  });
}

void graph_entered(const ObservedCall& call, const void* erased) {
  const auto& params = *static_cast<const cuGraphLaunch_params*>(erased);
  consider_timing(call, mixed(0, number_of(params.hGraph)), params.hStream);
}

void graph_left(const ObservedCall& call, const void* erased) {
  const auto& params = *static_cast<const cuGraphLaunch_params*>(erased);
  record_launch(call, params.hStream, [&](Shape& shape, std::vector<std::uint64_t>& words) {
    shape.kernel = number_of(params.hGraph);
    shape.flags = Shape::kGraph;
    words = GraphWords::instance().get(params.hGraph);
  });
}

void read_graph(const ObservedCall& call, const CUgraphExec* instance, CUgraph graph) try {
  if (call.result != CUDA_SUCCESS || !is_recording()) return;
  GraphWords::instance().set(*instance, addresses_in(graph));
} catch (const DriverError&) {
  GraphWords::instance().forget(*instance);  // It is replayed with no operands.
}

void observe_graphs() {
  const auto made = [](const ObservedCall& call, const auto& params) {
    read_graph(call, params.phGraphExec, params.hGraph);
  };
  OVERSUB_OBSERVE(cuGraphInstantiate, nullptr, made);
  OVERSUB_OBSERVE(cuGraphInstantiate_v2, nullptr, made);
  OVERSUB_OBSERVE(cuGraphInstantiateWithFlags, nullptr, made);
  OVERSUB_OBSERVE_BOTH(cuGraphInstantiateWithParams, _ptsz, nullptr, made);

  const auto updated = [](const ObservedCall& call, const auto& params) {
    read_graph(call, &params.hGraphExec, params.hGraph);
  };
  OVERSUB_OBSERVE(cuGraphExecUpdate, nullptr, updated);
  OVERSUB_OBSERVE(cuGraphExecUpdate_v2, nullptr, updated);

  const auto destroyed = [](const ObservedCall&, const auto& params) {
    GraphWords::instance().forget(params.hGraphExec);
  };
  OVERSUB_OBSERVE(cuGraphExecDestroy, destroyed, nullptr);

  for (const auto id :
       {CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz}) {
    hook::observe(id, {graph_entered, graph_left, sizeof(cuGraphLaunch_params), start_timing});
  }
}

template <class Params>
void observe_kernels(std::initializer_list<std::uint32_t> ids) {
  for (const std::uint32_t id : ids) {
    hook::observe(id, {kernel_entered<Params>, kernel_left<Params>, sizeof(Params), start_timing});
  }
}

}  // namespace

void observe_launches() {
  observe_kernels<cuLaunchKernel_params>(
      {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz});
  observe_kernels<cuLaunchKernelEx_params>(
      {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz});
  observe_kernels<cuLaunchCooperativeKernel_params>(
      {CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel,
       CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz});
  observe_graphs();
}

}  // namespace oversub::call_recorder
