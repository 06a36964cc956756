#include "hook/multi_tensor.h"

#include <algorithm>
#include <cstring>

namespace oversub {
namespace {

// From ATen/native/cuda/MultiTensorApply.cuh, by the number of lists.
constexpr std::size_t kSlots[] = {110, 64, 48, 36, 30};
constexpr std::size_t kSlotsWithScalars[] = {96, 64, 48, 36, 30};
constexpr std::size_t kBlocks = 320;
// One byte for each block's slot, and an int for its piece of the tensor.
constexpr std::size_t kBlockMapsSize = kBlocks * 5;

}  // namespace

std::optional<MultiTensorLayout> MultiTensorLayout::recognise(std::string_view kernel,
                                                              std::size_t size) {
  if (kernel.find("multi_tensor_apply_kernel") == kernel.npos) return std::nullopt;
  struct Form {
    std::string_view mangled;
    std::size_t scalar_size;
    bool has_steps;
  };
  static constexpr Form kForms[] = {{"32FusedOptimizerTensorListMetadataILi", 0, true},
                                    {"18TensorListMetadataILi", 0, false},
                                    {"28TensorListScalarListMetadataIfLi", 4, false},
                                    {"28TensorListScalarListMetadataIdLi", 8, false}};
  for (const Form& form : kForms) {
    const std::size_t found = kernel.find(form.mangled);
    if (found == kernel.npos) continue;
    const std::string_view depth = kernel.substr(found + form.mangled.size(), 2);
    if (depth.size() != 2 || depth[0] < '1' || depth[0] > '5' || depth[1] != 'E') break;

    MultiTensorLayout layout;
    layout.lists_ = depth[0] - '0';
    const std::size_t slots_with_scalars = kSlotsWithScalars[layout.lists_ - 1];
    layout.slots_ = form.scalar_size ? slots_with_scalars : kSlots[layout.lists_ - 1];
    std::size_t offset = (layout.lists_ + 1) * layout.slots_ * 8;  // Addresses, then lengths.
    if (form.has_steps) layout.steps_offset_ = offset;
    offset += form.has_steps ? slots_with_scalars * 8 : layout.slots_ * form.scalar_size;
    layout.block_map_offset_ = offset;
    const std::size_t trailer = form.scalar_size ? 0 : 8;
    if (offset + kBlockMapsSize + trailer == size) return layout;
    break;
  }
  return std::nullopt;
}

bool MultiTensorLayout::read(const void* argument, std::uint64_t blocks,
                             std::vector<std::uint64_t>& words) const {
  if (!argument || blocks == 0 || blocks > kBlocks) return false;
  const auto* bytes = static_cast<const std::uint8_t*>(argument);
  const std::uint8_t* slot_of_block = bytes + block_map_offset_;
  const std::size_t used = *std::max_element(slot_of_block, slot_of_block + blocks) + 1;
  if (used > slots_) return false;

  const auto append = [&](std::size_t offset) {
    words.resize(words.size() + used);
    std::memcpy(words.data() + words.size() - used, bytes + offset, used * 8);
  };
  for (std::size_t list = 0; list < lists_; ++list) append(list * slots_ * 8);
  if (steps_offset_) append(steps_offset_);
  return true;
}

}  // namespace oversub
