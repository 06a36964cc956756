#pragma once

#include <array>
#include <map>

#include "base/bytes.h"

namespace oversub::host {

// What the program has said with madvise of forks and core dumps. Linux keeps that with a mapping,
// so it must be said again of each mapping that takes the place of another.
class Advice {
 public:
  static bool is_lasting(int advice);

  void note(char* start, Bytes size, int advice);
  void forget(char* start, Bytes size);
  void give_again(char* start, Bytes size) const;
  // MADV_WIPEONFORK, which Linux has only for anonymous memory.
  void wipe_in_child() const;

 private:
  using Ranges = std::map<char*, char*>;  // start to end

  std::array<Ranges, 3> ranges_;
};

}  // namespace oversub::host
