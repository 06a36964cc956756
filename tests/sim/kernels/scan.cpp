// The twin of the product's kernel in native/gpu/pager/scan_kernel.h.
#include "gpu/pager/scan_kernel.h"
#include "kernels/words.h"

namespace sim {

SIM_KERNEL(oversub_scan) {
  using oversub::scan_kernel::Piece;
  const auto live = launch.argument<CUdeviceptr>(1);
  const auto base = launch.argument<uint64_t>(2), size = launch.argument<uint64_t>(3);
  const auto is_live = [&](uint64_t word) {
    const uint64_t bit = (word - base) >> 21;
    return word - base < size && memory.load<uint8_t>(live + bit / 8) >> bit % 8 & 1;
  };
  std::vector<uint64_t> words;
  for (unsigned block = 0; block < launch.grid[0]; ++block) {
    const CUdeviceptr at = launch.argument<CUdeviceptr>(0) + block * sizeof(Piece);
    const auto address = memory.load<CUdeviceptr>(at);
    Access::require_aligned(address, sizeof address);
    words.resize(memory.load<uint32_t>(at + offsetof(Piece, words)));
    memory.read(address, words.data(), words.size() * sizeof address);
    if (const auto copies = launch.argument<CUdeviceptr>(4)) {
      memory.write(copies + block * oversub::scan_kernel::kPieceSize, words.data(),
                   words.size() * sizeof address);
    } else if (std::ranges::any_of(words, is_live)) {
      memory.store(at + offsetof(Piece, has_address), 1u);
    }
  }
}

}  // namespace sim
