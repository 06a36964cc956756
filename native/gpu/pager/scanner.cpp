#include "gpu/pager/scanner.h"

#include <algorithm>
#include <cstring>

#include "gpu/pager/scan_kernel.h"
#include "gpu/pager/unpaged_memory.h"

namespace oversub {
namespace {

constexpr Bytes kWordSize = sizeof(std::uint64_t);
using scan_kernel::kPieceSize;
constexpr std::size_t kPiecesInLaunch = 4096;
constexpr std::size_t kPiecesInCopy = 4;
// The driver puts its own allocations on either side of ours.
constexpr Bytes kAroundArena = 256 * kGiB;

void append_pieces(Scanner::Range range, std::vector<Scanner::Range>& pieces) {
  const CUdeviceptr end = round_down(range.extent.end(), kWordSize);
  for (auto start = round_up(range.extent.address, kWordSize); start < end; start += kPieceSize) {
    pieces.push_back({{start, std::min<Bytes>(kPieceSize, end - start)}, range.allocation});
  }
}

template <class Visit>
void in_batches(std::span<const Scanner::Range> pieces, std::size_t size, Visit visit) {
  for (std::size_t first = 0; first < pieces.size(); first += size) {
    visit(pieces.subspan(first, std::min(size, pieces.size() - first)));
  }
}

}  // namespace

// Followed by the bitmap.
struct Scanner::Buffers {
  scan_kernel::Piece pieces[kPiecesInLaunch];
  std::uint64_t copies[kPiecesInCopy][kPieceSize / kWordSize];

  std::uint8_t* bitmap() { return reinterpret_cast<std::uint8_t*>(this + 1); }
};

Scanner::Scanner(CUcontext context, Extent arena)
    : context_(context),
      covered_{excess(arena.address, kAroundArena), arena.size + 2 * kAroundArena} {
  CUmodule module;
  OVERSUB_CU(cuModuleLoadData, &module, scan_kernel::kPtx);
  module_.reset(module);
  OVERSUB_CU(cuModuleGetFunction, &kernel_, module, "oversub_scan");

  const Bytes bitmap_size = covered_.size / kGranule / 8 + 1;
  void* memory;
  OVERSUB_CU(cuMemHostAlloc, &memory, sizeof(Buffers) + bitmap_size, CU_MEMHOSTALLOC_DEVICEMAP);
  buffers_.reset(memory);
  OVERSUB_CU(cuMemHostGetDevicePointer, &buffers_on_device_, memory, 0);
  std::memset(buffers().bitmap(), 0, bitmap_size);
}

void Scanner::seek(std::span<const Extent> targets) {
  mark_targets(false);
  targets_.assign(targets.begin(), targets.end());
  mark_targets(true);
}

void Scanner::mark_targets(bool sought) {
  std::uint8_t* bitmap = buffers().bitmap();
  for (const Extent& target : targets_) {
    if (!covered_.contains(target)) continue;
    const Bytes last = (target.end() - 1 - covered_.address) / kGranule;
    for (Bytes bit = (target.address - covered_.address) / kGranule; bit <= last; ++bit) {
      bitmap[bit / 8] = sought ? bitmap[bit / 8] | 1 << bit % 8 : 0;
    }
  }
}

std::vector<Extent> Scanner::scan(std::span<const Range> paged, std::span<const Range> unpaged,
                                  std::vector<StoredPointer>& found) {
  UnpagedMemory& memory = UnpagedMemory::instance();
  std::shared_lock no_frees(memory.frees(), std::defer_lock);
  if (!unpaged.empty()) no_frees.lock();
  std::vector<Extent> gone;
  std::vector<Range> for_kernel;
  for (const Range& range : unpaged) {
    const auto block = memory.look_up(range.allocation.address);
    bool is_there = block && block->extent == range.allocation;
    // Pinned memory goes with its context, which may be released for the last time unseen.
    if (is_there && block->on_host)
      is_there = memory.ask_driver(range.allocation.address).has_value();
    std::vector<Range> pieces;
    if (is_there) append_pieces(range, pieces);
    for (const Range& piece : pieces) {
      if (block->is_plain && block->on_host) {
        search(piece, reinterpret_cast<const std::uint64_t*>(piece.extent.address), found);
      } else if (block->is_plain && block->context == context_) {
        for_kernel.push_back(piece);
      } else {
        is_there = is_there && search_by_copy(piece, found);
      }
    }
    if (!is_there) gone.push_back(range.allocation);
  }
  const auto sift_all = [&] {
    in_batches(for_kernel, kPiecesInLaunch, [&](auto batch) { sift(batch, found); });
    for_kernel.clear();
  };
  for (const Range& range : paged) {
    append_pieces(range, for_kernel);
    if (for_kernel.size() >= kPiecesInLaunch) sift_all();
  }
  sift_all();
  return gone;
}

void Scanner::sift(std::span<const Range> pieces, std::vector<StoredPointer>& found) {
  launch(pieces, false);
  std::vector<Range> likely;
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    if (buffers().pieces[index].has_address) likely.push_back(pieces[index]);
  }
  in_batches(likely, kPiecesInCopy, [&](std::span<const Range> batch) {
    launch(batch, true);
    for (std::size_t index = 0; index < batch.size(); ++index) {
      search(batch[index], buffers().copies[index], found);
    }
  });
}

void Scanner::launch(std::span<const Range> pieces, bool copies) {
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const auto [address, size] = pieces[index].extent;
    buffers().pieces[index] = {address, static_cast<std::uint32_t>(size / kWordSize), 0};
  }
  CUdeviceptr bitmap = buffers_on_device_ + sizeof(Buffers);
  CUdeviceptr target = copies ? buffers_on_device_ + offsetof(Buffers, copies) : 0;
  void* arguments[] = {&buffers_on_device_, &bitmap, &covered_.address, &covered_.size, &target};
  OVERSUB_CU(cuLaunchKernel, kernel_, pieces.size(), 1, 1, scan_kernel::kThreads, 1, 1, 0,
             stream_.get(), arguments, nullptr);
  OVERSUB_CU(cuStreamSynchronize, stream_.get());
}

// For memory that may go unseen, or that this GPU may not reach. A kernel would fault there, while
// this is refused.
bool Scanner::search_by_copy(Range piece, std::vector<StoredPointer>& found) {
  const auto [address, size] = piece.extent;
  const auto block = UnpagedMemory::ask_driver(address);
  if (!block || !block->extent.contains(piece.extent)) {
    UnpagedMemory::instance().forget(piece.allocation);
    return false;
  }
  if (driver().cuMemcpyDtoHAsync(buffers().copies[0], address, size, stream_.get())) return false;
  OVERSUB_CU(cuStreamSynchronize, stream_.get());
  search(piece, buffers().copies[0], found);
  return true;
}

// A kernel may be writing to pinned memory meanwhile, which is then read again later.
[[gnu::no_sanitize("thread")]] void Scanner::search(Range piece, const std::uint64_t* words,
                                                    std::vector<StoredPointer>& found) const {
  if (targets_.empty()) return;
  const Extent all = hull(targets_.front(), targets_.back());
  for (Bytes index = 0; index < piece.extent.size / kWordSize; ++index) {
    const std::uint64_t word = words[index];
    if (const Extent* target = all.contains(word) ? extent_at(targets_, word) : nullptr) {
      found.push_back({piece.extent.address + index * kWordSize, piece.allocation, word, *target});
    }
  }
}

}  // namespace oversub
