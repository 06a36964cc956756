// CUPTI takes one subscriber, and PyTorch's profiler records nothing of the GPU unless it becomes
// that. But its records come by CUPTI's activity calls, which need no subscription. Callbacks only
// tell it of new contexts, and let it shut CUPTI down, which would end the hook too.
#include "entry/frameworks/torch_profiler.h"

#include <array>
#include <cstdint>
#include <mutex>

#include "driver/call_params.h"
#include "entry/frameworks/jump_slots.h"

namespace oversub {
namespace {

constexpr int kCuptiSuccess = 0, kCuptiNotSupported = 27;

// The leading fields of CUpti_ActivityAPI.
struct CallRecord {
  enum Kind : std::uint32_t { kDriver = 4, kRuntime = 5 } kind;
  std::uint32_t id;
  std::uint64_t start, end;
  std::uint32_t process, thread, correlation;
};

int (*g_next_record)(std::uint8_t* buffer, std::size_t size, CallRecord** record);

int pretend_to_subscribe(void** subscriber) {
  *subscriber = subscriber;  // Any handle but null.
  return kCuptiSuccess;
}

int do_nothing() { return kCuptiSuccess; }

// It would wait for ever for the callback in which it means to shut CUPTI down.
int refuse() { return kCuptiNotSupported; }

// With oversub's own launches among the program's, two calls can get one correlation number, on
// which the profiler fails. It may read the records more than once.
bool repeats_correlation(const CallRecord& record) {
  const bool is_launch =
      record.kind == CallRecord::kDriver && (record.id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel ||
                                             record.id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx);
  if (!is_launch && record.kind != CallRecord::kRuntime) return false;
  static constinit std::mutex mutex;
  static constinit std::array<CallRecord, 4096> recent{};
  const std::lock_guard lock(mutex);
  CallRecord& first = recent[record.correlation % recent.size()];
  if (first.correlation != record.correlation) first = record;
  return first.start != record.start;
}

int next_record(std::uint8_t* buffer, std::size_t size, CallRecord** record) {
  while (true) {
    const int status = g_next_record(buffer, size, record);
    if (status != kCuptiSuccess || !repeats_correlation(**record)) return status;
  }
}

template <class Function>
void replace(const char* symbol, Function* replacement, Function** original = nullptr) {
  void* unused;
  redirect_import("libtorch_cpu.so", symbol, reinterpret_cast<void*>(replacement),
                  original ? reinterpret_cast<void**>(original) : &unused);
}

}  // namespace

void share_cupti_with_torch() {
  for (const char* symbol : {"cuptiSubscribe", "cuptiSubscribe_v2"})
    replace(symbol, pretend_to_subscribe);
  for (const char* symbol : {"cuptiEnableCallback", "cuptiUnsubscribe", "cuptiFinalize"}) {
    replace(symbol, do_nothing);
  }
  replace("cuptiEnableDomain", refuse);
  replace("cuptiActivityGetNextRecord", next_record, &g_next_record);
}

}  // namespace oversub
