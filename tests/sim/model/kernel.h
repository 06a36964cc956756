// What the C++ twin of a PTX kernel sees. To add one, put a file like this in kernels/:
//
//   SIM_KERNEL(increment) {
//     auto word = launch.argument<CUdeviceptr>(0);
//     memory.store(word, memory.load<uint32_t>(word) + 1);
//   }
//
// A twin runs once, and does the work of the whole grid.
#pragma once

#include <array>
#include <cstring>
#include <string>
#include <vector>

#include "model/access.h"

namespace sim {

struct Function;

struct Launch {
  template <class T>
  T argument(size_t index) const {
    T value;
    std::memcpy(&value, argument_bytes(index, sizeof value), sizeof value);
    return value;
  }
  // Faults if the PTX gives that parameter another size.
  const char* argument_bytes(size_t index, size_t size) const;

  std::shared_ptr<const Function> function;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  std::vector<char> arguments;
};

using Twin = void (*)(const Launch& launch, Access& memory);

inline std::map<std::string, Twin>& twins() { return immortal<std::map<std::string, Twin>>(); }

#define SIM_KERNEL(name)                                                       \
  static void name##_twin(const ::sim::Launch&, ::sim::Access&);               \
  static const ::sim::Twin name##_bound = ::sim::twins()[#name] = name##_twin; \
  static void name##_twin(const ::sim::Launch& launch, ::sim::Access& memory)

}  // namespace sim
