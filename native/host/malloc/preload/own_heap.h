#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace oversub::host {

// Serves the small blocks of oversub's own threads, for each of which glibc would reserve an arena
// of 64 MiB. It has no lock, since a thread of the program may be paused as it frees such a block.
class OwnHeap {
 public:
  // Null if the block is too large, or the heap is full.
  void* allocate(std::size_t size) {
    if (size > kLargest - kHeader) return nullptr;
    const unsigned size_class = std::bit_width(size + kHeader - 1);
    std::atomic<List>& list = free_[size_class];
    for (List head = list; head.first != 0;) {
      const List rest{header(head.first).next, head.changes + 1};
      if (list.compare_exchange_weak(head, rest)) return bytes_ + head.first;
    }
    const std::size_t start = used_.fetch_add(std::size_t{1} << size_class);
    if (start + (std::size_t{1} << size_class) >= kSize) return nullptr;
    header(start + kHeader).size_class = size_class;
    return bytes_ + start + kHeader;
  }

  void free(void* block) {
    const std::uint32_t offset = offset_of(block);
    std::atomic<List>& list = free_[header(offset).size_class];
    List head = list;
    do {
      header(offset).next = head.first;
    } while (!list.compare_exchange_weak(head, {offset, head.changes + 1}));
  }

  bool holds(const void* block) const { return offset_of(block) < kSize; }

  std::size_t usable_size(void* block) {
    return (std::size_t{1} << header(offset_of(block)).size_class) - kHeader;
  }

 private:
  static constexpr std::size_t kSize = 4 << 20, kLargest = 128 << 10, kHeader = 16;

  struct Header {
    std::atomic<std::uint32_t> next;
    std::uint32_t size_class;
  };

  // `changes` tells a list from an earlier one with the same head.
  struct alignas(8) List {
    std::uint32_t first = 0, changes = 0;
  };

  std::uintptr_t offset_of(const void* block) const {
    return reinterpret_cast<std::uintptr_t>(block) - reinterpret_cast<std::uintptr_t>(bytes_);
  }
  Header& header(std::size_t offset) {
    return *reinterpret_cast<Header*>(bytes_ + offset - kHeader);
  }

  alignas(kHeader) char bytes_[kSize]{};
  std::atomic<std::size_t> used_{0};
  std::atomic<List> free_[std::bit_width(kLargest)]{};
};

}  // namespace oversub::host
