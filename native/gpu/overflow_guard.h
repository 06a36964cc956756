#pragma once

#include "base/bytes.h"

// Lets an adapter catch the allocation that takes the program past GPU and host memory together,
// before the operation that made it has changed anything.
namespace oversub {

struct OverflowGuard {
  enum Policy { allow, refuse_until_launch, refuse };

  Policy policy = allow;
  bool launched = false;  // A launch, copy or memset has been made.
  // One was refused as out of memory. The call may go on all the same, if a pool's retry succeeds.
  bool refused = false;
  // A launch that names too much fails without poisoning the process, and so do those after it.
  // Whoever sets this must report `oversized`, since a library may ignore the launch's error.
  bool guards_launches = false;
  Bytes oversized = 0;  // What that launch named.

  bool refuses() const { return policy == refuse || (policy == refuse_until_launch && !launched); }
};

// This thread's.
OverflowGuard& overflow_guard() noexcept;

// Sets this thread's policy for the length of a call.
class OverflowGuardScope {
 public:
  explicit OverflowGuardScope(OverflowGuard::Policy policy, bool guards_launches = false)
      : current_(overflow_guard()), outer_(current_), reports_(guards_launches) {
    current_.policy = policy;
    current_.launched = current_.refused = false;
    current_.guards_launches |= guards_launches;
  }
  OverflowGuardScope(const OverflowGuardScope&) = delete;

  ~OverflowGuardScope() {
    current_.policy = outer_.policy;
    current_.launched |= outer_.launched;
    current_.refused = outer_.refused;
    current_.guards_launches = outer_.guards_launches;
    if (reports_) current_.oversized = outer_.oversized;
  }

  bool repeatable() const { return current_.refused && current_.refuses(); }
  Bytes oversized() const { return current_.oversized; }

 private:
  OverflowGuard& current_;
  const OverflowGuard outer_;
  const bool reports_;
};

// What one operation's operands could exceed: nothing, the GPU, or the GPU and host memory
// together.
enum class Overflow { kNone, kDevice, kMemory };

// The worst of any GPU. Takes no lock.
Overflow overflow() noexcept;

// Whether so many of some GPU's largest allocation would exceed memory. Takes no lock.
bool largest_exceeds_memory(int copies) noexcept;

// Whether the data exceeds memory only by what pools have cached. Takes no lock. False while a
// graph is captured, when nothing may be freed.
bool only_cache_exceeds_memory() noexcept;

}  // namespace oversub
