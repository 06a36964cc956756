#pragma once

#include <cuda.h>

#include <optional>
#include <string>

#include "intercept/operands/cubin.h"

namespace oversub {

// What a kernel's handle stands for.
struct Signature {
  std::string name;
  std::optional<ParameterSizes> sizes;  // None if they cannot be found.
  const void* module = nullptr;         // Or library.
  bool is_function = true;              // Otherwise the handle is a CUkernel.
};

// From the driver, or else from the cubin. `launched_as` is CUPTI's name for it, or null. The
// caller holds an OwnCalls.
Signature signature_of(CUfunction handle, const char* launched_as);

}  // namespace oversub
