#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace oversub {

// The argument of PyTorch's foreach and fused optimizer kernels. It has slots for dozens of
// tensors, and the unused ones hold old addresses, which a plain scan would page in: gigabytes, for
// nothing.
class MultiTensorLayout {
 public:
  // Nothing unless both the kernel's name and the argument's size are the known ones.
  static std::optional<MultiTensorLayout> recognise(std::string_view kernel, std::size_t size);

  // Appends the addresses in the slots that the first `blocks` blocks use. False, with nothing
  // appended, if the contents make no sense.
  bool read(const void* argument, std::uint64_t blocks, std::vector<std::uint64_t>& words) const;

  bool is_fused_optimizer() const { return steps_offset_ != 0; }
  bool operator==(const MultiTensorLayout&) const = default;

 private:
  std::size_t lists_ = 0;
  std::size_t slots_ = 0;
  std::size_t blocks_ = 0;
  std::size_t slot_number_size_ = 0;
  std::size_t steps_offset_ = 0;  // The fused optimizers' step counters, or 0.
  std::size_t block_map_offset_ = 0;
};

}  // namespace oversub
