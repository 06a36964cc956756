#pragma once

// Lets an adapter catch the allocation that takes the program past GPU and host memory together,
// before the operation that made it has changed anything.
namespace oversub {

enum class Crossing {
  allow,
  refuse_until_launch,  // Becomes `allow` at the thread's next launch, copy or memset.
  refuse,
  refused,  // One was refused as out of memory.
};

// This thread's.
Crossing& crossing() noexcept;

// Whether live data exceeds the device and host budgets. Takes no lock.
bool exceeds_memory() noexcept;

}  // namespace oversub
