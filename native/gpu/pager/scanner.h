#pragma once

#include <span>
#include <vector>

#include "driver/handles.h"
#include "gpu/pager/built_tables.h"

namespace oversub {

// Searches memory for pointers. A kernel sifts it, and the CPU reads only the pieces that
// have a likely one. For one thread at a time, with the GPU's context current.
class Scanner {
 public:
  struct Range {
    Extent extent;
    Extent allocation;
  };

  Scanner(CUcontext context, Extent arena);

  // The allocations that pointers are sought to, in order.
  void seek(std::span<const Extent> targets);
  // The paged ranges must stay mapped. Gives the unpaged allocations that have gone. Throws
  // DriverError.
  std::vector<Extent> scan(std::span<const Range> paged, std::span<const Range> unpaged,
                           std::vector<StoredPointer>& found);

 private:
  struct Buffers;

  void mark_targets(bool sought);
  void sift(std::span<const Range> pieces, std::vector<StoredPointer>& found);
  void launch(std::span<const Range> pieces, bool copies);
  bool search_by_copy(Range piece, std::vector<StoredPointer>& found);
  void search(Range piece, const std::uint64_t* words, std::vector<StoredPointer>& found) const;
  Buffers& buffers() const { return *static_cast<Buffers*>(buffers_.get()); }

  const CUcontext context_;
  Extent covered_;  // By the kernel's bitmap.
  std::vector<Extent> targets_;
  Stream stream_ = make_stream();
  Module module_;
  CUfunction kernel_ = nullptr;
  PinnedBuffer buffers_;
  CUdeviceptr buffers_on_device_ = 0;
};

}  // namespace oversub
