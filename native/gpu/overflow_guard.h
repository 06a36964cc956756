#pragma once

// Lets an adapter catch the allocation that takes the program past GPU and host memory together,
// before the operation that made it has changed anything.
namespace oversub {

struct Crossing {
  enum Policy { allow, refuse_until_launch, refuse };

  Policy policy = allow;
  bool launched = false;  // A launch, copy or memset has been made.
  // One was refused as out of memory. The call may go on all the same, if a pool's retry succeeds.
  bool refused = false;

  bool refuses() const { return policy == refuse || (policy == refuse_until_launch && !launched); }
};

// This thread's.
Crossing& crossing() noexcept;

// Whether allocated memory exceeds some GPU's device budget and the host's. Takes no lock.
bool exceeds_memory() noexcept;

}  // namespace oversub
