#pragma once

namespace oversub::host {

// Lives around a call that may block. It keeps the call from beginning while the world is being
// stopped, and notes the time from which its timeout counts.
class BlockingCall {
 public:
  BlockingCall();
  ~BlockingCall();
};

// Stands in front of the C library's calls that a signal could cut short, and of its long reads,
// during which a thread could not be paused. Call it once.
void interpose_blocking_calls();

}  // namespace oversub::host
