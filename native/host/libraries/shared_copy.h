#pragma once

#include <sys/types.h>

#include <memory>

#include "base/bytes.h"
#include "base/own_threads.h"

namespace oversub::host {

// A spill file that stands in for shared memory, for data that a library copies to its workers. It
// has no name, so no exit leaves it behind, and only this user's processes can follow its link.
class SharedCopy {
 public:
  // Null if the spill budget or the disk has no room for it, or if workers could not open it.
  static std::unique_ptr<SharedCopy> create(Bytes size);
  // Whether to have more would leave oversub too few descriptors.
  static bool are_too_many();
  // In any process.
  static bool is_one(int descriptor);

  SharedCopy(const SharedCopy&) = delete;
  ~SharedCopy();

  const char* path() const { return link_.c_str(); }

 private:
  SharedCopy(int descriptor, Bytes size);

  const int descriptor_;  // among oversub's own
  const Bytes size_;
  const OwnLink link_;
  const pid_t owner_;
};

}  // namespace oversub::host
