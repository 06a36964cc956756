#pragma once

#include <bitset>

#include "base/bytes.h"
#include "base/clock.h"

// Rows are mostly gathered with memcpy, which knows how much it will touch, as a page fault does
// not. Where reads are small, it asks for all of that at once.
namespace oversub::host {

// The addresses at which copies do so. One that is there by mistake costs a system call.
class CopyHints {
 public:
  static constexpr std::size_t kPlaces = 1 << 16;

  void add(const char* start, Bytes size);
  // In place of the last ones.
  void put_in_force() const;

 private:
  std::bitset<kPlaces> places_;
};

// Any thread may call this.
void withdraw_copy_hints();

// Of all threads together.
Duration time_in_copy_hints();

// Until there are hints, the program's copies are left alone. Call this now and then, from one
// thread. It may wait for a library to load.
void hook_copies_if_hinted();

}  // namespace oversub::host
