#include "host/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>

namespace oversub::host {
namespace {

// Bits of an entry in /proc/self/pagemap.
constexpr std::uint64_t kPresent = 1ULL << 63;
constexpr std::uint64_t kSwapped = 1ULL << 62;
constexpr std::uint64_t kOfFile = 1ULL << 61;

bool read_entries(int fd, const char* start, std::span<std::uint64_t> entries) {
  const off_t offset = reinterpret_cast<uintptr_t>(start) / getpagesize() * sizeof entries[0];
  return pread(fd, entries.data(), entries.size_bytes(), offset) ==
         static_cast<ssize_t>(entries.size_bytes());
}

template <class Test>
bool any_entry(int fd, const char* start, Bytes size, Test test) {
  const Bytes page = getpagesize();
  std::uint64_t buffer[1024];
  for (Bytes at = 0; at < size; at += std::size(buffer) * page) {
    const std::span entries(buffer, std::min<Bytes>(std::size(buffer), (size - at) / page));
    if (!read_entries(fd, start + at, entries) || std::ranges::any_of(entries, test)) return true;
  }
  return false;
}

}  // namespace

Bytes resident_bytes(const char* start, Bytes size) {
  const Bytes page = getpagesize();
  unsigned char flags[4096];
  Bytes resident = 0;
  for (Bytes at = 0; at < size; at += sizeof flags * page) {
    const Bytes pages = std::min<Bytes>(sizeof flags, (size - at) / page);
    if (mincore(const_cast<char*>(start + at), pages * page, flags) != 0) break;
    resident += page * std::count_if(flags, flags + pages, [](auto flag) { return flag & 1; });
  }
  return resident;
}

PageMap::PageMap() : fd_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {}

PageMap::~PageMap() {
  if (fd_ >= 0) close(fd_);
}

bool PageMap::has_own_pages(const char* start, Bytes size) const {
  return any_entry(fd_, start, size, [](std::uint64_t entry) {
    return (entry & (kPresent | kSwapped)) && !(entry & kOfFile);
  });
}

bool PageMap::has_any_page(const char* start, Bytes size) const {
  return any_entry(fd_, start, size, [](std::uint64_t entry) { return entry & kPresent; });
}

bool PageMap::is_mapped(const char* address) const {
  std::uint64_t entry;
  return read_entries(fd_, address, {&entry, 1}) && (entry & kPresent);
}

}  // namespace oversub::host
