#include "intercept/operands/nccl_work.h"

#include <bit>
#include <cstring>

#include "base/notice.h"
#include "gpu/pagers.h"

namespace oversub {
namespace {

// From NCCL 2.22: ncclDevKernelArgs, which is followed by its ncclDevWorkBatches.
struct NcclArguments {
  static constexpr std::size_t kLargest = 4096;
  static constexpr std::uint8_t kInQueue = 1;

  std::uint64_t communicator;
  std::uint64_t channels;
  std::uint8_t storage;
  std::uint32_t queue_mask;
  CUdeviceptr queue;
};

struct NcclBatch {
  std::uint32_t flags;
  std::uint32_t offset;
  std::uint64_t entries;  // A bit for each that it uses, from `offset` on.

  // The sizes of entries change with the release, so this reads a little too far.
  Bytes reach() const {
    constexpr std::uint32_t kRegistered = 2;
    return std::bit_width(entries) * Bytes{(flags >> 15 & 3) == kRegistered ? 512u : 160u};
  }
};

// Before that: an ncclWork, of which each channel has a chain.
struct NcclLink {
  static constexpr Bytes kSize = 512;

  std::int32_t next;
  std::uint16_t function;
  std::uint8_t flags;

  bool is_last() const { return flags & 1; }
};

template <class Value>
Value read_as(const void* place) {
  Value value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

// The pinned allocation around `address`. Empty if that is not memory that the CPU can read.
Extent pinned_around(CUdeviceptr address) {
  const OwnCalls own;
  const auto ask = [&](void* answer, CUpointer_attribute attribute) {
    return driver().cuPointerGetAttribute(answer, attribute, address) == CUDA_SUCCESS;
  };
  unsigned type = 0;
  Extent whole{};
  const bool readable = !pagers().at(address) && ask(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) &&
                        type == CU_MEMORYTYPE_HOST &&
                        ask(&whole.address, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) &&
                        ask(&whole.size, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
  return readable ? whole : Extent{};
}

void add_if_ours(CUdeviceptr place, std::vector<std::uint64_t>& words) {
  const auto word = read_as<std::uint64_t>(reinterpret_cast<const void*>(place));
  if (pagers().at(word)) words.push_back(word);
}

void scan_batches(std::span<const std::byte> arguments, std::vector<std::uint64_t>& words) {
  if (arguments.size() < sizeof(NcclArguments) + sizeof(NcclBatch)) return;
  const auto header = read_as<NcclArguments>(arguments.data());
  if (header.storage != NcclArguments::kInQueue) return;
  if (pinned_around(header.queue).end() <= header.queue + header.queue_mask) {
    static std::atomic<bool> told{false};
    if (told.exchange(true)) return;
    return alert(
        "cannot see which arrays a large group of NCCL operations uses, so it may fault once data "
        "has left the GPU. Set NCCL_GDRCOPY_FIFO_ENABLE=0");
  }
  // A launch's entries are adjacent, and their offsets roll over.
  const auto batches = arguments.subspan(sizeof header);
  const std::uint32_t origin = read_as<NcclBatch>(batches.data()).offset;
  std::int64_t first = 0, end = 0;
  for (std::size_t at = 0; at + sizeof(NcclBatch) <= batches.size(); at += sizeof(NcclBatch)) {
    const auto batch = read_as<NcclBatch>(&batches[at]);
    if (batch.entries == 0) break;
    const std::int64_t start = static_cast<std::int32_t>(batch.offset - origin);
    first = std::min(first, start);
    end = std::max<std::int64_t>(end, start + batch.reach());
  }
  end = std::min<std::int64_t>(end, first + header.queue_mask);
  for (std::int64_t offset = first; offset < end; offset += 8) {
    add_if_ours(header.queue + ((origin + offset) & header.queue_mask & ~7), words);
  }
}

// In a graph, the chains are in GPU memory, and the hook has seen them copied there.
void scan_chains(std::uint64_t channels, CUdeviceptr head, std::vector<std::uint64_t>& words) {
  const Extent queue = pinned_around(head);
  Bytes links_left = queue.size / NcclLink::kSize;
  for (int channel = 0; channel < std::popcount(channels); ++channel) {
    for (std::int64_t index = channel; links_left > 0; --links_left) {
      const CUdeviceptr start = head + index * NcclLink::kSize;
      if (start < queue.address || start + NcclLink::kSize > queue.end()) break;
      for (Bytes offset = 0; offset < NcclLink::kSize; offset += 8)
        add_if_ours(start + offset, words);
      const auto link = read_as<NcclLink>(reinterpret_cast<const void*>(start));
      if (link.is_last()) break;
      index = link.next;
    }
  }
}

}  // namespace

NcclLayout nccl_layout_of(std::string_view name, std::span<const std::size_t> sizes) {
  if (name.find("ncclDevKernel") == name.npos && name.find("ncclKernel") == name.npos) {
    return NcclLayout::kNone;
  }
  if (sizes.size() == 1 && sizes[0] >= NcclArguments::kLargest) return NcclLayout::kBatches;
  const bool three_words = sizes.size() == 3 && std::ranges::count(sizes, 8) == 3;
  return three_words ? NcclLayout::kChains : NcclLayout::kNone;
}

void scan_nccl_queue(NcclLayout layout, const KernelLaunch& launch,
                     std::vector<std::uint64_t>& words) {
  if (layout == NcclLayout::kBatches && launch.arguments) {
    scan_batches({static_cast<std::byte*>(launch.arguments[0]), NcclArguments::kLargest}, words);
  } else if (layout == NcclLayout::kBatches && launch.extra) {
    scan_batches(packed_arguments(launch.extra), words);
  } else if (launch.arguments) {
    scan_chains(read_as<std::uint64_t>(launch.arguments[1]),
                read_as<CUdeviceptr>(launch.arguments[2]), words);
  }
}

}  // namespace oversub
