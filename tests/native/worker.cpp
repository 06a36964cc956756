#include "worker.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "entry/runtime/pools.h"

namespace stress {
namespace {

constexpr std::size_t kMostArrays = 9;

std::uint32_t pattern(std::uint64_t index, std::uint32_t seed) {
  return static_cast<std::uint32_t>(index) * 2654435761u + seed;
}

void hint(void (oversub::Pager::*give)(oversub::Extent), const Array& array) {
  const oversub::OwnCalls own;
  (oversub::pagers().at(array.address)->*give)(array.extent());
}

}  // namespace

void fail(const std::string& problem) {
  std::fprintf(stderr, "FAILED: %s\n", problem.c_str());
  std::_Exit(1);
}

Worker::Worker(std::uint64_t seed, CUmodule kernels, std::vector<Array> shared)
    : random_(seed), kernels_(kernels), shared_(std::move(shared)) {
  for (int index = 0; index < kOwnStreams; ++index) {
    CU(cuStreamCreate(&streams_[index], CU_STREAM_NON_BLOCKING));
  }
  CU(cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING));
  CU(cuMemAlloc(&table_, 8));
  CU(cuMemAlloc(&mismatches_, 8));
  CU(cuMemsetD8Async(mismatches_, 0, 8, stream()));
  CU(cuStreamSynchronize(stream()));
}

void Worker::step() {
  static constexpr std::pair<void (Worker::*)(), int> kWeights[] = {
      {&Worker::allocate, 5},
      {&Worker::free, 2},
      {&Worker::update, 8},
      {&Worker::verify, 4},
      {&Worker::read_shared, 3},
      {&Worker::copy, 2},
      {&Worker::upload, 1},
      {&Worker::download, 1},
      {&Worker::update_through_table, 2},
      {&Worker::update_through_graph, 1},
      {&Worker::keep, 1},
      {&Worker::prefetch, 1},
      {&Worker::evict, 1},
      {&Worker::pass_through_pool, 2},
      {&Worker::replace_stream, 1}};
  current_ = below(streams_.size());
  if (arrays_.size() < kMostArrays / 2) return allocate();
  int total = 0;
  for (const auto& entry : kWeights) total += entry.second;
  int choice = below(total);
  for (const auto& [action, weight] : kWeights) {
    if ((choice -= weight) < 0) return (this->*action)();
  }
}

std::vector<Array> Worker::finish() {
  for (Array& array : arrays_) {
    take(array);
    check(array);
  }
  for (const CUstream each : streams_) CU(cuStreamSynchronize(each));
  require_no_mismatch();
  return std::move(arrays_);
}

void Worker::take(Array& array) {
  const int last = std::exchange(array.stream, current_);
  if (last == current_) return;
  CU(cuEventRecord(event_, streams_[last]));
  CU(cuStreamWaitEvent(stream(), event_, 0));
}

// The hook treats small and large grids differently.
template <class... Arguments>
void Worker::launch(const char* kernel, Arguments... arguments) {
  CUfunction function;
  CU(cuModuleGetFunction(&function, kernels_, kernel));
  void* pointers[] = {&arguments...};
  CU(cuLaunchKernel(function, below(8) ? 256 : 1, 1, 1, 256, 1, 1, 0, stream(), pointers, nullptr));
}

void Worker::fill(Array& array) {
  array.seed = random_();
  launch("fill", array.address, array.words(), array.seed);
}

void Worker::check(const Array& array) {
  launch("check", array.address, array.words(), array.seed, mismatches_);
}

void Worker::require_no_mismatch() {
  std::uint64_t count;
  CU(cuMemcpyDtoHAsync(&count, mismatches_, sizeof count, stream()));
  CU(cuStreamSynchronize(stream()));
  if (count > 0) fail("a kernel read " + std::to_string(count) + " wrong words");
}

void Worker::allocate() {
  if (arrays_.size() >= kMostArrays) return;
  const Bytes size = 2 * kMiB + 4 * below((kLargestArray - 2 * kMiB) / 4);
  Array array{.size = size, .stream = current_};
  CU(below(2) ? cuMemAlloc(&array.address, size) : cuMemAllocAsync(&array.address, size, stream()));
  fill(arrays_.emplace_back(array));
}

void Worker::free() {
  std::swap(any(), arrays_.back());
  Array& array = arrays_.back();
  take(array);
  check(array);
  CU(below(2) ? cuMemFree(array.address) : cuMemFreeAsync(array.address, stream()));
  arrays_.pop_back();
}

void Worker::update() {
  Array& array = any();
  take(array);
  launch("add", array.address, array.words(), 1u);
  ++array.seed;
}

void Worker::verify() {
  Array& array = any();
  take(array);
  check(array);
  if (below(4) == 0) require_no_mismatch();
}

void Worker::read_shared() {
  if (shared_.empty()) return;
  const Array& array = shared_[below(shared_.size())];
  check(array);
  if (below(8) > 0) return;
  hint(&oversub::Pager::evict, array);
  hint(&oversub::Pager::prefetch, array);
}

void Worker::copy() {
  Array *target = &any(), *source = &any();
  if (target == source) return;
  if (target->size > source->size) std::swap(target, source);
  take(*target);
  take(*source);
  CU(cuMemcpyDtoDAsync(target->address, source->address, target->size, stream()));
  target->seed = source->seed;
}

void Worker::upload() {
  Array& array = any();
  take(array);
  array.seed = random_();
  buffer_.resize(array.words());
  for (std::size_t index = 0; index < buffer_.size(); ++index) {
    buffer_[index] = pattern(index, array.seed);
  }
  CU(cuMemcpyHtoDAsync(array.address, buffer_.data(), array.size, stream()));
}

void Worker::download() {
  Array& array = any();
  take(array);
  const std::uint64_t first = below(array.words());
  buffer_.resize(array.words() - first);
  CU(cuMemcpyDtoHAsync(buffer_.data(), array.address + 4 * first, 4 * buffer_.size(), stream()));
  CU(cuStreamSynchronize(stream()));
  for (std::size_t index = 0; index < buffer_.size(); ++index) {
    if (buffer_[index] != pattern(first + index, array.seed)) fail("a copy read a wrong word");
  }
}

void Worker::update_through_table() {
  current_ = 0;  // The table's.
  Array& array = any();
  take(array);
  CU(cuMemcpyHtoDAsync(table_, &array.address, 8, stream()));
  launch("add_through_table", table_, std::uint64_t{1}, array.words(), 1u);
  ++array.seed;
}

void Worker::update_through_graph() {
  current_ = below(kOwnStreams);
  Array& array = any();
  take(array);
  CUgraph graph;
  CUgraphExec executable;
  CU(cuStreamBeginCapture(stream(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  launch("add", array.address, array.words(), 1u);
  CU(cuStreamEndCapture(stream(), &graph));
  CU(cuGraphInstantiateWithFlags(&executable, graph, 0));
  CU(cuGraphDestroy(graph));
  CU(cuGraphLaunch(executable, stream()));
  CU(cuGraphExecDestroy(executable));
  ++array.seed;
}

// At most one small array, so that the smallest budgets can still hold any call's operands.
void Worker::keep() {
  const auto kept = std::ranges::find_if(arrays_, &Array::kept);
  Array& array = kept != arrays_.end() ? *kept : any();
  if (array.size > kLargestArray / 2) return;
  array.kept = !array.kept;
  hint(array.kept ? &oversub::Pager::keep : &oversub::Pager::unkeep, array);
}

void Worker::prefetch() { hint(&oversub::Pager::prefetch, any()); }

void Worker::evict() {
  const Array& array = any();
  hint(&oversub::Pager::evict, array);
  if (below(2)) hint(&oversub::Pager::prefetch, array);
}

void Worker::pass_through_pool() {
  Array& array = any();
  take(array);
  const std::uint64_t ticket = oversub::runtime::block_reused(array.extent());
  check(array);
  oversub::runtime::block_freed(array.extent(), ticket);
  for (int calls = below(4); calls > 0; --calls) read_shared();
  if (below(2)) oversub::runtime::block_reused(array.extent());  // Naming it must do as well.
  fill(array);
}

// The old one may still have work queued.
void Worker::replace_stream() {
  current_ = below(kOwnStreams);
  CU(cuEventRecord(event_, stream()));
  CU(cuStreamDestroy(stream()));
  CU(cuStreamCreate(&streams_[current_], CU_STREAM_NON_BLOCKING));
  CU(cuStreamWaitEvent(stream(), event_, 0));
}

}  // namespace stress
