#pragma once

// oversub's one pthread_atfork, so that the order of its handlers is the order of its locks,
// whichever part happened to start first.
namespace oversub {

// Before a fork they run from first to last, and after it from last to first. A stage's handlers
// may therefore use the stages below it, in parent and child. A fork may wait for a paused
// thread's lock while the evictor waits for the fork's; the limit on an idle pause ends that.
enum class ForkStage { kHost, kGpu, kAttribution, kTrace, kProcessTables };

struct ForkHandlers {
  void (*before)() = nullptr;
  void (*in_parent)() = nullptr;
  void (*in_child)() = nullptr;
};

// For good. Takes no lock.
void on_fork(ForkStage stage, ForkHandlers handlers);

}  // namespace oversub
