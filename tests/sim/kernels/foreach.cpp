// A kernel with the name and the argument of one of PyTorch's foreach kernels. Each block adds one
// to every word of the tensor in its slot.
#include "kernels/words.h"

namespace sim {

SIM_KERNEL(_ZN2at6native25multi_tensor_apply_kernelINS0_18TensorListMetadataILi1EEEEEvT_) {
  struct Metadata {
    CUdeviceptr addresses[110];
    uint64_t lengths[110];
    uint8_t slot_of_block[320];
    int piece_of_block[320];
    int first_tensor;
  };
  auto metadata = launch.argument<Metadata>(0);
  for (unsigned block = 0; block < launch.grid[0]; ++block) {
    auto slot = metadata.slot_of_block[block];
    add_words(memory, metadata.addresses[slot], metadata.addresses[slot], metadata.lengths[slot],
              1);
  }
}

}  // namespace sim
