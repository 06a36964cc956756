#pragma once

#include <atomic>

#include "base/fork_handlers.h"
#include "observe/attribution/sites.h"
#include "observe/trace/trace.h"

namespace oversub::attribution {

// A block's place in the trace, which must see it freed only if it saw it allocated.
class Traced {
 public:
  Traced() = default;
  Traced(trace::Block block, const Site* site) {
    if (!trace::on()) return;
    block_ = block;
    block_.site = site->traced();
    process_ = process();
    trace::allocated(block_);
  }

  void end() const {
    if (process_ != 0 && process_ == process()) trace::freed(block_);
  }

 private:
  // A forked child has a trace of its own.
  static int process() {
    static std::atomic<int> generation = [] {
      on_fork(ForkStage::kTrace, {.in_child = [] { ++generation; }});
      return 1;
    }();
    return generation.load(std::memory_order_relaxed);
  }

  trace::Block block_{};
  int process_ = 0;
};

}  // namespace oversub::attribution
