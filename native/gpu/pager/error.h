#pragma once

#include <cuda.h>

#include <stdexcept>

#include "base/bytes.h"

namespace oversub {

// A request that the tiers cannot serve. Nothing was changed, and the message says what would help.
class PagingError : public std::runtime_error {
 public:
  PagingError(const std::string& message, CUresult result)
      : std::runtime_error(message), status(result) {}
  CUresult status;
  Bytes oversized = 0;  // The size of a call's operands, if that is what was too much.
};

}  // namespace oversub
