#pragma once

#include "gpu/pager/table_search.h"

namespace oversub {

// While everything is on the GPU and nothing moves, calls are only counted. When that ends, every
// chunk stays pinned until those calls have left, and then waits for all their work.
class FastPath {
 public:
  FastPath(const Fences& fences, Chunks& chunks, TableSearch& search)
      : fences_(fences), chunks_(chunks), search_(search) {}

  // Closes the path at once if it is not `allowed`, and otherwise opens it as soon as it can.
  void update(bool allowed);

  // These three take no lock. A call that enters must leave, whether or not the path was open.
  bool is_open() const { return is_open_; }
  bool enter() { return ++calls_inside_, is_open_; }
  // Whether it was the last to leave a closed path, so that `update` has pins to drop.
  bool leave() { return --calls_inside_ == 0 && !is_open_; }

 private:
  const Fences& fences_;
  Chunks& chunks_;
  TableSearch& search_;

  std::atomic<bool> is_open_{false};
  std::atomic<int> calls_inside_{0};
  std::vector<Chunk*> pinned_;
};

}  // namespace oversub
