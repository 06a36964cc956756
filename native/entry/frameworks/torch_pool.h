#pragma once

namespace oversub {

// Listens to PyTorch's caching allocator, which must be loaded. It tells its profiler of every
// block that it hands out or takes back, and from that the pager learns which data is dead, with no
// need to empty the cache. Its cudaMalloc is also routed here, for when the hook is out of action.
// False if this build of PyTorch cannot be listened to, which costs only speed.
bool watch_torch_pool();

}  // namespace oversub
