#pragma once

// Lets an adapter catch the allocation that takes the program past GPU and host memory together,
// before the operation that made it has changed anything.
namespace oversub {

struct OverflowGuard {
  enum Policy { allow, refuse_until_launch, refuse };

  Policy policy = allow;
  bool launched = false;  // A launch, copy or memset has been made.
  // One was refused as out of memory. The call may go on all the same, if a pool's retry succeeds.
  bool refused = false;

  bool refuses() const { return policy == refuse || (policy == refuse_until_launch && !launched); }
};

// This thread's.
OverflowGuard& overflow_guard() noexcept;

// What one operation's operands could exceed: nothing, the GPU, or the GPU and host memory
// together.
enum class Overflow { kNone, kDevice, kMemory };

// The worst of any GPU. Takes no lock.
Overflow overflow() noexcept;

}  // namespace oversub
