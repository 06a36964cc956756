// Delivers CUPTI's callbacks around one driver call. Used without the driver's lock.
#pragma once

#include "model/abi.h"

namespace sim {

struct Subscriber;
struct Module;

// The first is under the driver's lock. The second follows on the same thread, without it.
void queue_module_event(ModuleEvent event, const Module& module);
void deliver_module_events();

class CallbackScope {
 public:
  // Runs the entry callback, which may change `params`.
  CallbackScope(const char* name, uint32_t id, void* params, CUfunction launched);
  // Runs the exit callback, and returns the status that it left.
  CUresult finish(CUresult status);

 private:
  void deliver(Site site);

  const Subscriber* subscriber_ = nullptr;
  uint32_t id_;
  CUresult status_ = CUDA_SUCCESS;
  uint64_t correlation_ = 0;
  CallbackData data_{};
};

}  // namespace sim
