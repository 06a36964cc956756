// A context needs GPU memory, and other processes' pagers may have taken it all.
#include "budget/gpu_share.h"
#include "intercept/call.h"

namespace oversub {
namespace {

void make_room_for_context(Call& call, CUdevice device) {
  const std::string uuid = uuid_of(device);
  if (uuid.empty()) return;
  call.at_exit = [room = std::make_shared<RoomForContext>(uuid)](CUresult&) mutable {
    room.reset();
  };
}

}  // namespace

void add_context_handlers(Handlers& handlers) {
  const auto retain = [](Call& call, auto& params) {
    unsigned flags;
    int is_active = 1;
    driver().cuDevicePrimaryCtxGetState(params.dev, &flags, &is_active);
    if (!is_active) make_room_for_context(call, params.dev);
  };
  const auto create = [](Call& call, auto& params) { make_room_for_context(call, params.dev); };
  OVERSUB_ON(kAlways, cuDevicePrimaryCtxRetain, retain);
  OVERSUB_ON(kAlways, cuCtxCreate_v2, create);
  OVERSUB_ON(kAlways, cuCtxCreate_v3, create);
  OVERSUB_ON(kAlways, cuCtxCreate_v4, create);
}

}  // namespace oversub
