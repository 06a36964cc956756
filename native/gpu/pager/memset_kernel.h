#pragma once

#include <cstdint>

#include "driver/handles.h"
#include "gpu/pager/address_space.h"

namespace oversub {

// Takes the place of a memset in a graph. The driver ties a memset node to the mappings that it
// saw, so their chunks could never move again.
class MemsetKernel {
 public:
  static constexpr const char* kName = "oversub_memset";
  static constexpr std::size_t kParameterSizes[] = {8, 8, 4};

  // In the current context. Throws DriverError.
  MemsetKernel();

  CUfunction function() const { return function_; }
  // Every aligned word of `range`, or what it has of one, becomes `pattern`.
  CUresult launch(Extent range, std::uint32_t pattern, CUstream stream) const;

 private:
  Module module_;
  CUfunction function_ = nullptr;
};

}  // namespace oversub
