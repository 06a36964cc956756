// Stream capture, and the rules by which other calls spoil it.
#pragma once

#include "model/graph.h"

namespace sim {

struct Capture {
  // Marks the capture as invalid, and fails the call that did it.
  [[noreturn]] void invalidate(CUresult status);

  uint64_t id;
  CUstreamCaptureMode mode;
  uint64_t thread;
  std::shared_ptr<Graph> graph;
  std::vector<std::shared_ptr<Stream>> streams;  // The first began it; empty once it has ended.
  bool invalid;
};

void begin_capture(const std::shared_ptr<Stream>& stream, CUstreamCaptureMode mode);
std::shared_ptr<Graph> end_capture(Stream& stream);
// `stream` waits for `event`, and at least one of them is part of a capture.
void wait_in_capture(const std::shared_ptr<Stream>& stream, const Event& event);

// For calls such as cuMemAlloc, which only a thread in relaxed mode may make during a capture.
void refuse_if_unsafe();
// For synchronising a context, which no mode allows while one of its streams captures.
void refuse_if_capturing(const Context& context);
// The capture, if any, that work in this stream would implicitly wait for.
Capture* implicit_capture(const Stream& stream);
// The stream, if the capture rules let work be added to it.
std::shared_ptr<Stream> stream_for_work(CUstream handle);
// The same, for a call that cannot be captured.
std::shared_ptr<Stream> uncaptured_stream(CUstream handle);

// Queues the command, or captures it and returns null.
WorkPtr submit(Stream& stream, Command command);

}  // namespace sim
