// The twins of sim_only.ptx, which says what each one does.
#include "kernels/words.h"
#include "model/opaque.h"

namespace sim {

SIM_KERNEL(add_through_tensor_map) {
  TensorMap map = TensorMap::from(launch.argument<CUtensorMap>(0));
  add_words(memory, map.address(), map.address(), map.size / 4, launch.argument<uint32_t>(1));
}

SIM_KERNEL(sum_texture) {
  AddressSpace::Range range;
  {
    Locked locked;
    auto found = textures().find(launch.argument<CUtexObject>(0));
    if (found == textures().end()) throw Error{CUDA_ERROR_ILLEGAL_ADDRESS, "no such texture"};
    range = found->second;
  }
  memory.atomic_add(launch.argument<CUdeviceptr>(1), sum_words(memory, range.base, range.size / 4));
}

SIM_KERNEL(add_through_tables) {
  const auto inner = memory.load<CUdeviceptr>(launch.argument<CUdeviceptr>(0));
  const auto data = memory.load<CUdeviceptr>(inner);
  add_words(memory, data, data, launch.argument<uint64_t>(1), 1);
}

static std::atomic<uint64_t> remembered_data, remembered_count;

SIM_KERNEL(remember) {
  static_cast<void>(memory);
  remembered_data = launch.argument<CUdeviceptr>(0);
  remembered_count = launch.argument<uint64_t>(1);
}

SIM_KERNEL(add_to_remembered) {
  static_cast<void>(launch);
  add_words(memory, remembered_data.load(), remembered_data.load(), remembered_count, 1);
}

SIM_KERNEL(cupy_add__uint32) {
  const auto data = launch.argument<CUdeviceptr>(0);
  add_words(memory, data, data, launch.argument<uint64_t>(1), launch.argument<uint32_t>(2));
}

static void add_one_to_entry(Access& memory, CUdeviceptr entry) {
  const auto data = memory.load<CUdeviceptr>(entry);
  add_words(memory, data, data, memory.load<uint64_t>(entry + 8), 1);
}

SIM_KERNEL(ncclDevKernel_Generic) {
  const auto words = launch.argument<std::array<uint64_t, 512>>(0);
  const uint64_t mask = words[2] >> 32, queue = words[3], offset = words[4] >> 32;
  for (int entry = 0; entry < 64; ++entry) {
    if (words[5] >> entry & 1) add_one_to_entry(memory, queue + ((offset + 16 * entry) & mask));
  }
}

SIM_KERNEL(ncclKernel_SendRecv) {
  const auto head = launch.argument<CUdeviceptr>(2);
  for (CUdeviceptr link = head;; link = head + 512 * int64_t{memory.load<int32_t>(link)}) {
    add_one_to_entry(memory, link + 8);
    if (memory.load<uint8_t>(link + 6) & 1) return;
  }
}

SIM_KERNEL(hold) {
  auto flags = launch.argument<CUdeviceptr>(1);
  memory.load<uint32_t>(launch.argument<CUdeviceptr>(0));
  memory.store<uint32_t>(flags + 4, 1);
  memory.spin_until([&] { return memory.load<uint32_t>(flags); });
}

}  // namespace sim
