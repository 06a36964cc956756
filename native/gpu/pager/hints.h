#pragma once

#include "gpu/pager/admission.h"

namespace oversub {

struct SharedFrame {
  Gpu::Handle handle;
  Bytes size;
};

// Where the program asks for its data to be, and where users that the hook cannot see need it.
class Hints {
 public:
  Hints(const PagerOptions& options, const Fences& fences, Chunks& chunks, const Limits& limits,
        MoveEngine& engine, Admission& admission)
      : options_(options),
        fences_(fences),
        chunks_(chunks),
        limits_(limits),
        engine_(engine),
        admission_(admission) {}

  void keep(Extent extent);
  void unkeep(Extent extent);
  void prefetch(Extent extent);
  void evict(Extent extent);
  // Keeps the allocation at `address` until it is freed, however often it is asked to.
  void hold(CUdeviceptr address);
  bool is_held(CUdeviceptr address) const;
  // Holds a whole allocation on the GPU and gives its frames, or throws PagingError.
  std::vector<SharedFrame> share(Extent whole);

 private:
  const PagerOptions& options_;
  const Fences& fences_;
  Chunks& chunks_;
  const Limits& limits_;
  MoveEngine& engine_;
  Admission& admission_;
};

}  // namespace oversub
