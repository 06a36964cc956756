// Loading a library's kernels takes host memory, at some 600 MB/s. The pager gives none back
// meanwhile, probably for want of a lock of the driver's, so the room is made before each load.
#include "budget/host_room.h"
#include "intercept/call.h"

namespace oversub {
namespace {

// Of PyTorch's, cuBLAS's and cuDNN's, the largest took 45 MiB.
constexpr Bytes kLargestLoad = 64 * kMiB;
// With every tier full, each of a library's many loads would wait in vain.
constexpr Duration kRestAfterFailure = 10s;

void make_room_for_code(Call&, void*) {
  static constinit std::atomic<Instant> next_try{};
  if (Clock::now() < next_try.load()) return;
  if (!make_host_room(std::min<Bytes>(kLargestLoad, Ledger::instance().host_slack))) {
    next_try = Clock::now() + kRestAfterFailure;
  }
}

}  // namespace

void add_code_handlers(Handlers& handlers) {
  for (const auto id :
       {CUPTI_DRIVER_TRACE_CBID_cuLibraryLoadData, CUPTI_DRIVER_TRACE_CBID_cuLibraryLoadFromFile,
        CUPTI_DRIVER_TRACE_CBID_cuModuleLoad, CUPTI_DRIVER_TRACE_CBID_cuModuleLoadData,
        CUPTI_DRIVER_TRACE_CBID_cuModuleLoadDataEx,
        CUPTI_DRIVER_TRACE_CBID_cuModuleLoadFatBinary}) {
    handlers.add_undecoded(id, make_room_for_code);
  }
}

}  // namespace oversub
