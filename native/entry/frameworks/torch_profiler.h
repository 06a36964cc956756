#pragma once

namespace oversub {

// Lets PyTorch's profiler record kernels beside the hook. PyTorch must be loaded.
void share_cupti_with_torch();

}  // namespace oversub
