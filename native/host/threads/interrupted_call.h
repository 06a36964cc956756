#pragma once

#include <ucontext.h>

#include <array>
#include <cstdint>
#include <optional>

#include "base/clock.h"

// A signal cuts short the system call that its thread is blocked in. This makes the rest of the
// call from the handler, so that the program gets the result that it would have had.
namespace oversub::host {

struct SystemCall {
  long number;
  std::array<long, 6> arguments;

  // Whether a signal can be sent to a thread that is blocked in it, and be made up for.
  bool can_be_resumed() const;
};

// Tells one call from another. A handler can see all that goes into it, but not the call's number.
std::uint64_t fingerprint(const std::array<long, 6>& arguments, long stack, long instruction);
std::uint64_t fingerprint(const ucontext_t&);

// The call that a wrapper of ours is making on this thread.
struct WrappedCall {
  Instant began{};
  long number = -1;  // if it is known
  const void* frame = nullptr;
};
// Returns the one before, which a signal's handler may have interrupted.
WrappedCall exchange_wrapped_call(const WrappedCall&);

class InterruptedCall {
 public:
  // Make it first thing in the handler. `number` is the call that the thread was seen blocked in,
  // if any.
  InterruptedCall(ucontext_t&, std::optional<long> number);

  // Whether the thread was in a call, where a signal of the program's would have ended its wait.
  bool was_waiting() const { return is_rewound_ || is_resumed_call_ || number_; }

  // Call with all signals blocked. Takes a signal of the program's that has come meanwhile and
  // would have ended the call; `finish` then lets it do so.
  void take_programs_signal();
  void finish();

 private:
  long resume(const SystemCall&, long result);

  ucontext_t& context_;
  std::optional<long> number_;
  Instant began_;
  bool is_rewound_;
  bool is_resumed_call_;
  bool ends_by_signal_ = false;
};

}  // namespace oversub::host
