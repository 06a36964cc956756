#include "model/capture.h"

#include <algorithm>
#include <utility>

namespace sim {
namespace {

std::vector<std::shared_ptr<Capture>>& open_captures() {
  return immortal<std::vector<std::shared_ptr<Capture>>>();
}

void invalidate_all(CUresult status, auto is_affected) {
  bool any = false;
  for (auto& capture : open_captures()) {
    if (is_affected(*capture)) capture->invalid = any = true;
  }
  require(!any, status);
}

// Whether the first stream's frontier depends on every node.
bool is_joined(const Capture& capture) {
  auto& nodes = capture.graph->nodes;
  auto& frontier = capture.streams[0]->frontier;
  std::vector<bool> reached(nodes.size());
  for (size_t i = nodes.size(); i--;) {
    if (!reached[i] && !std::ranges::count(frontier, nodes[i].get())) return false;
    for (size_t dependency : nodes[i]->dependencies) reached[dependency] = true;
  }
  return true;
}

}  // namespace

void Capture::invalidate(CUresult status) {
  invalid = true;
  throw Error{status};
}

void begin_capture(const std::shared_ptr<Stream>& stream, CUstreamCaptureMode mode) {
  static uint64_t last_id;
  require(!stream->is_legacy(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
  stream->capture = std::make_shared<Capture>(
      Capture{++last_id, mode, this_thread_id(), std::make_shared<Graph>(), {stream}});
  open_captures().push_back(stream->capture);
}

std::shared_ptr<Graph> end_capture(Stream& stream) {
  std::shared_ptr<Capture> capture = stream.capture;
  require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
  if (capture->streams[0].get() != &stream) {
    capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  }
  bool own_thread =
      capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == this_thread_id();
  bool joined = is_joined(*capture);
  for (auto& member : std::exchange(capture->streams, {})) {
    member->capture.reset();
    member->frontier.clear();
  }
  std::erase(open_captures(), capture);
  require(own_thread, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  require(!capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  require(joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  return std::move(capture->graph);
}

void wait_in_capture(const std::shared_ptr<Stream>& stream, const Event& event) {
  if (!event.capture) {
    if (event.marker) stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    return;
  }
  require(!event.capture->streams.empty());
  if (stream->is_legacy()) event.capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream->capture) {
    stream->capture = event.capture;
    event.capture->streams.push_back(stream);
  } else if (stream->capture != event.capture) {
    event.capture->invalid = true;
    stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  for (Node* node : event.frontier) {
    if (!std::ranges::count(stream->frontier, node)) stream->frontier.push_back(node);
  }
}

void refuse_if_unsafe() {
  CUstreamCaptureMode mode = thread_state.capture_mode;
  if (mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  invalidate_all(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const Capture& capture) {
    if (capture.thread == this_thread_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

void refuse_if_capturing(const Context& context) {
  invalidate_all(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 [&](const Capture& capture) { return capture.streams[0]->owner == &context; });
}

Capture* implicit_capture(const Stream& stream) {
  if (!stream.is_legacy()) return nullptr;
  for (auto& capture : open_captures()) {
    for (auto& member : capture->streams) {
      if (member->owner == stream.owner && member->is_blocking()) return capture.get();
    }
  }
  return nullptr;
}

std::shared_ptr<Stream> stream_for_work(CUstream handle) {
  auto stream = stream_of(handle);
  if (Capture* capture = implicit_capture(*stream)) {
    capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  require(!stream->capture || !stream->capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return stream;
}

std::shared_ptr<Stream> uncaptured_stream(CUstream handle) {
  auto stream = stream_for_work(handle);
  if (stream->capture) stream->capture->invalidate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return stream;
}

WorkPtr submit(Stream& stream, Command command) {
  if (stream.capture) {
    stream.frontier = {stream.capture->graph->add(std::move(command), stream.frontier)};
    return nullptr;
  }
  std::string name = name_of(command);
  return stream.enqueue(std::move(name),
                        [queued = std::move(command)](Access& memory) { execute(queued, memory); });
}

}  // namespace sim
