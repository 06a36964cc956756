// CUPTI takes one subscriber, and PyTorch's profiler records nothing of the GPU unless it becomes
// that. But its records come by CUPTI's activity calls, which need no subscription. Callbacks only
// tell it of new contexts, and let it shut CUPTI down, which would end the hook too.
#include "entry/frameworks/torch_profiler.h"

#include "entry/frameworks/jump_slots.h"

namespace oversub {
namespace {

constexpr int kCuptiSuccess = 0;

int pretend_to_subscribe(void** subscriber) {
  *subscriber = subscriber;  // Any handle but null.
  return kCuptiSuccess;
}

int do_nothing() { return kCuptiSuccess; }

template <class Function>
void replace(const char* symbol, Function* replacement) {
  void* original;
  redirect_import("libtorch_cpu.so", symbol, reinterpret_cast<void*>(replacement), &original);
}

}  // namespace

void share_cupti_with_torch() {
  for (const char* symbol : {"cuptiSubscribe", "cuptiSubscribe_v2"})
    replace(symbol, pretend_to_subscribe);
  for (const char* symbol :
       {"cuptiEnableCallback", "cuptiEnableDomain", "cuptiUnsubscribe", "cuptiFinalize"}) {
    replace(symbol, do_nothing);
  }
}

}  // namespace oversub
