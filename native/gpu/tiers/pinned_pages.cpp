#include "gpu/tiers/pinned_pages.h"

#include <sys/mman.h>

#include "budget/ledger.h"
#include "gpu/tiers/gpu.h"
#include "gpu/tiers/windows.h"

namespace oversub {
namespace {

constexpr Bytes kSmallPage = 4 * kKiB;

CUdeviceptr address_of(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

// Aligned for huge pages, which are pinned several times faster.
std::byte* map_aligned(Bytes size) {
  void* mapped =
      mmap(nullptr, size + kGranule, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw DriverError("mmap", CUDA_ERROR_OUT_OF_MEMORY);
  auto* first = static_cast<std::byte*>(mapped);
  const Bytes before = round_up(address_of(first), kGranule) - address_of(first);
  if (before > 0) munmap(first, before);
  munmap(first + before + size, kGranule - before);
  madvise(first + before, size, MADV_HUGEPAGE);
  madvise(first + before, size, MADV_DONTFORK);
  madvise(first + before, size, MADV_DONTDUMP);
  return first + before;
}

}  // namespace

PinnedPages::PinnedPages(Bytes size) : size_(size), data_(map_aligned(size)) {
  try {
    Windows::instance().add(address_of(data_), size);
    populate();
    OVERSUB_CU(cuMemHostRegister, data_, size, CU_MEMHOSTREGISTER_DEVICEMAP);
    is_registered_ = true;
    OVERSUB_CU(cuMemHostGetDevicePointer, &on_gpu_, data_, 0);
    Windows::instance().add(on_gpu_, size);
  } catch (...) {
    release();
    throw;
  }
}

// A granule at a time, here and in `release`, so that the ledger's figure keeps up with RSS.
void PinnedPages::populate() {
  for (; populated_ < size_; populated_ += kGranule) {
    Ledger::instance().host_in_rss += kGranule;
    for (Bytes page = 0; page < kGranule; page += kSmallPage) data_[populated_ + page] = {};
  }
}

void PinnedPages::release() {
  if (is_registered_) driver().cuMemHostUnregister(data_);
  // While the addresses are still ours.
  Windows::instance().remove(address_of(data_));
  Windows::instance().remove(on_gpu_);
  for (Bytes offset = 0; offset < size_; offset += kGranule) {
    munmap(data_ + offset, kGranule);
    if (offset < populated_) Ledger::instance().host_in_rss -= kGranule;
  }
}

}  // namespace oversub
