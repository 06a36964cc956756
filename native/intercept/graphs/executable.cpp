#include "intercept/graphs/executable.h"

namespace oversub {
namespace {

// A graph whose operands take less than this part of the GPU is not worth a clone. It leaves room
// for the limit to fall, as it does when other processes come.
constexpr Bytes kClonedFromOneIn = 4;

// Any kernel may then launch a graph to run after its own, which must not be a mere segment.
constinit std::atomic<bool> g_device_launches{false};

void protect(const NodeUse& use) {
  const auto note = [&](CUdeviceptr address) {
    if (Pager* pager = pagers().at(address)) pager->note_graph_use(address);
  };
  for (const NodeUse::Kernel& kernel : use.kernels) std::ranges::for_each(kernel.words, note);
  for (const CopyExtents& copy : use.copies) note(copy.target.address), note(copy.source.address);
}

bool exceeds(const GraphUse& use, Pager& pager, Bytes room) {
  if (pager.stats().allocated <= room) return false;
  Bytes size = 0;
  for (const Extent& allocation : use.allocations(pager)) size += allocation.size;
  return size > room;
}

}  // namespace

Executable::Executable(CUgraphExec handle) : handle_(handle) {
  const OwnCalls own;
  driver().cuCtxGetCurrent(&context_);
  driver().cuGraphExecGetFlags(handle, &flags_);
  if (flags_ & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) g_device_launches = true;
}

Executable::~Executable() {
  const OwnCalls own;
  drop_clone();
  after_segments_.reset();
}

void Executable::read(CUgraph graph) {
  const OwnCalls own;
  const std::lock_guard lock(mutex_);
  drop_clone();
  nodes_.clear();
  positions_.clear();
  whole_.reset();
  try {
    for (const CUgraphNode node : nodes_of(graph)) {
      positions_[node] = nodes_.size();
      nodes_.emplace_back().add_node(node);
      protect(nodes_.back());
    }
  } catch (const DriverError&) {
    return nodes_.push_back({.opaque = true});
  }
  Pager* pager = pagers().of_context(context_);
  if (!pager || !std::ranges::all_of(nodes_, &NodeUse::is_movable) ||
      !exceeds(whole(), *pager, pager->device_limit() / kClonedFromOneIn)) {
    return;
  }
  try {
    clone_ = clone_of(graph);
  } catch (const DriverError&) {
    // It is launched whole.
  }
}

void Executable::set_node(CUgraphNode node, NodeUse use, Update repeat,
                          const CUDA_KERNEL_NODE_PARAMS* kernel) {
  const OwnCalls own;
  protect(use);
  const std::lock_guard lock(mutex_);
  // After an update the program still names nodes by its first graph, which we no longer have.
  const auto [position, is_unknown] = positions_.try_emplace(node, nodes_.size());
  if (is_unknown) nodes_.emplace_back();
  if (clone_ && (is_unknown || !follow(node, use, repeat, kernel))) drop_clone();
  nodes_[position->second] = std::move(use);
  whole_.reset();
}

// Cutting again in each step would cost more than the step, so segments take the change once there
// are any. The clone takes only a kernel's, and is cut for any other.
bool Executable::follow(CUgraphNode node, const NodeUse& use, Update repeat,
                        const CUDA_KERNEL_NODE_PARAMS* kernel) {
  const InContext current(context_);
  const Pager* pager = pagers().of_context(context_);
  CUgraphNode cloned;
  if (driver().cuGraphNodeFindInClone(&cloned, node, clone_.get()) != CUDA_SUCCESS) return false;
  if (segments_.empty() && kernel) {
    return driver().cuGraphKernelNodeSetParams(cloned, kernel) == CUDA_SUCCESS;
  }
  if (!pager || !cut(*pager)) return false;
  const auto [segment, position] = places_.at(cloned);
  if (repeat(segment->exec.get(), segment->handles[position]) != CUDA_SUCCESS) return false;
  segment->nodes[position] = use;
  segment->use = GraphUse(segment->nodes);
  return true;
}

void Executable::set_enabled(CUgraphNode node, bool is_enabled) {
  const std::lock_guard lock(mutex_);
  disabled_.erase(node);
  if (!is_enabled) disabled_.insert(node);
}

void Executable::keep_whole() {
  const OwnCalls own;
  const std::lock_guard lock(mutex_);
  drop_clone();
}

bool Executable::launch(Call& call) {
  const CUstream stream = call.work.stream;
  std::unique_lock lock(mutex_);
  if (!call.is_capturing(stream)) {
    const bool in_segments = needs_segments(call) && cut(*call.pager);
    const CUresult status =
        follow_previous_launch(stream, in_segments ? Launched::kInSegments : Launched::kWhole);
    if (status != CUDA_SUCCESS) return call.answer(status), false;
    if (in_segments) return launch_segments(call), false;
  }
  whole().name(call.operands);
  lock.unlock();
  call.operands.add_launch({.id = handle_});
  return call.use(stream);
}

std::vector<std::uint64_t> Executable::addresses() {
  const std::lock_guard lock(mutex_);
  return whole().addresses();
}

std::vector<SegmentWords> Executable::launched_segments() {
  const std::lock_guard lock(mutex_);
  std::vector<SegmentWords> launched;
  if (launched_ != Launched::kInSegments) return launched;
  for (const Segment& each : segments_) launched.push_back({each.traits(), each.use.addresses()});
  return launched;
}

const GraphUse& Executable::whole() { return whole_ ? *whole_ : whole_.emplace(nodes_); }

bool Executable::needs_segments(const Call& call) {
  if (!clone_ || !disabled_.empty() || g_device_launches) return false;
  Pager& pager = *call.pager;
  CUcontext of_stream = nullptr;
  return call.context == context_ && pager.gpu().context() == context_ &&
         exceeds(whole(), pager, pager.device_limit()) &&
         driver().cuStreamGetCtx(call.work.stream, &of_stream) == CUDA_SUCCESS &&
         of_stream == context_;
}

bool Executable::cut(const Pager& pager) {
  if (!segments_.empty()) return true;
  const OwnCalls own;
  try {
    if (!after_segments_) after_segments_ = make_event();
    segments_ = cut_into_segments(clone_.get(), pager,
                                  flags_ & CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY);
  } catch (const DriverError&) {
    // As for a node that kernels may update, which cannot be taken out of a graph.
  }
  for (Segment& segment : segments_) {
    for (std::size_t position = 0; position < segment.origins.size(); ++position) {
      places_[segment.origins[position]] = {&segment, position};
    }
  }
  if (segments_.empty()) drop_clone();
  return !segments_.empty();
}

void Executable::drop_clone() {
  places_.clear();
  segments_.clear();
  clone_.reset();
}

// Launches of one graph never overlap, even in different streams. The driver sees to that only
// between whole ones, and for an upload, which runs nothing.
CUresult Executable::follow_previous_launch(CUstream stream, Launched next) {
  CUresult status = CUDA_SUCCESS;
  if (launched_ == Launched::kInSegments) {
    status = driver().cuStreamWaitEvent(stream, after_segments_.get(), 0);
  } else if (launched_ == Launched::kWhole && next == Launched::kInSegments) {
    status = driver().cuGraphUpload(handle_, stream);
  }
  if (status == CUDA_SUCCESS) launched_ = next;
  return status;
}

void Executable::launch_segments(Call& call) {
  const CUstream stream = call.work.stream;
  CUresult status = CUDA_SUCCESS;
  for (const Segment& segment : segments_) {
    call.operands.begin(*call.pager);
    segment.name(call.operands);
    if (!call.use(stream)) return;
    status = driver().cuGraphLaunch(segment.exec.get(), stream);
    call.finish_use(status);
    if (status != CUDA_SUCCESS) break;
  }
  if (status == CUDA_SUCCESS) status = driver().cuEventRecord(after_segments_.get(), stream);
  // A program that tried again would run the earlier segments twice.
  if (status != CUDA_SUCCESS) {
    failure::poison(DriverError("launching a graph in segments", status).what() + std::string("."),
                    status);
  }
  call.answer(status);
}

}  // namespace oversub
