// Inside the driver a failure is an exception; it becomes a status at the exported function.
#pragma once

#include <cstdio>
#include <string>

#include "model/abi.h"

namespace sim {

struct Error {
  CUresult status;
  std::string detail;
};

inline void require(bool condition, CUresult status = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Error{status};
}

// A required output parameter.
template <class T>
T& out(T* pointer) {
  require(pointer);
  return *pointer;
}

// For what a real driver would do and this one cannot: loud, so that no test passes by accident.
[[noreturn]] inline void not_modelled(const std::string& what) {
  std::fprintf(stderr, "simulated driver: not modelled: %s\n", what.c_str());
  throw Error{CUDA_ERROR_NOT_SUPPORTED};
}

}  // namespace sim
