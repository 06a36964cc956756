// The twins of kernels.ptx, which says what each one does.
#include <chrono>

#include "kernels/words.h"

namespace sim {
namespace {

uint32_t pattern(uint64_t index, uint32_t seed) { return uint32_t(index) * 2654435761u + seed; }

}  // namespace

SIM_KERNEL(fill) {
  auto seed = launch.argument<uint32_t>(2);
  for_each_word(memory, launch.argument<CUdeviceptr>(0), {}, launch.argument<uint64_t>(1),
                [=](uint32_t& word, uint64_t index) { word = pattern(index, seed); });
}

SIM_KERNEL(check) {
  auto seed = launch.argument<uint32_t>(2);
  uint64_t wrong = 0;
  for_each_word(memory, {}, launch.argument<CUdeviceptr>(0), launch.argument<uint64_t>(1),
                [&](uint32_t word, uint64_t index) { wrong += word != pattern(index, seed); });
  if (wrong) memory.atomic_add(launch.argument<CUdeviceptr>(3), wrong);
}

SIM_KERNEL(add) {
  auto data = launch.argument<CUdeviceptr>(0);
  add_words(memory, data, data, launch.argument<uint64_t>(1), launch.argument<uint32_t>(2));
}

SIM_KERNEL(negate) {
  auto data = launch.argument<CUdeviceptr>(0);
  for_each_word(memory, data, data, launch.argument<uint64_t>(1),
                [](uint32_t& word, uint64_t) { word = -word; });
}

SIM_KERNEL(sum) {
  uint64_t total = sum_words(memory, launch.argument<CUdeviceptr>(0), launch.argument<uint64_t>(1));
  memory.atomic_add(launch.argument<CUdeviceptr>(2), total);
}

SIM_KERNEL(add_struct) {
  struct Operands {
    uint32_t value;
    CUdeviceptr to, from;
    uint64_t count;
  };
  auto operands = launch.argument<Operands>(0);
  add_words(memory, operands.to, operands.from, operands.count, operands.value);
}

SIM_KERNEL(build_table) {
  auto table = launch.argument<CUdeviceptr>(0), base = launch.argument<CUdeviceptr>(2);
  auto entries = launch.argument<uint64_t>(1), stride = launch.argument<uint64_t>(3);
  for (uint64_t i = 0; i < entries; ++i) memory.store(table + i * sizeof base, base + i * stride);
}

SIM_KERNEL(copy_table) {
  auto to = launch.argument<CUdeviceptr>(0), from = launch.argument<CUdeviceptr>(1);
  add_words(memory, to, from, 2 * launch.argument<uint64_t>(2), 0);
}

SIM_KERNEL(set_entry) {
  auto table = launch.argument<CUdeviceptr>(0), pointer = launch.argument<CUdeviceptr>(2);
  memory.store(table + launch.argument<uint64_t>(1) * sizeof pointer, pointer);
}

SIM_KERNEL(add_through_table) {
  auto table = launch.argument<CUdeviceptr>(0);
  for (uint64_t i = 0; i < launch.argument<uint64_t>(1); ++i) {
    auto data = memory.load<CUdeviceptr>(table + i * sizeof table);
    add_words(memory, data, data, launch.argument<uint64_t>(2), launch.argument<uint32_t>(3));
  }
}

SIM_KERNEL(add_shared) {
  add_words(memory, launch.argument<CUdeviceptr>(0), launch.argument<CUdeviceptr>(1),
            launch.argument<uint64_t>(2), launch.argument<uint32_t>(3));
}

SIM_KERNEL(spin) {
  using Clock = std::chrono::steady_clock;
  auto flag = launch.argument<CUdeviceptr>(0);
  auto deadline = Clock::now() + std::chrono::nanoseconds(launch.argument<uint64_t>(1));
  memory.spin_until([&] { return memory.load<uint32_t>(flag) || Clock::now() > deadline; });
}

}  // namespace sim
