#pragma once

#include "host/threads/interrupted_call.h"

namespace oversub::host {

// Lives around a call that may block. It keeps the call from beginning while the world is being
// stopped, and notes which it is and when it began.
class BlockingCall {
 public:
  explicit BlockingCall(long number);
  ~BlockingCall() { exchange_wrapped_call(outer_); }

 private:
  WrappedCall outer_;
};

// Stands in front of the C library's calls that a signal could cut short, and of its long reads,
// during which a thread could not be paused. Call it once.
void interpose_blocking_calls();

}  // namespace oversub::host
