#include "host/arrays/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <ranges>
#include <span>

#include "base/own_threads.h"
#include "base/proc_file.h"

namespace oversub::host {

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

std::vector<bool> resident_pages(const char* start, Bytes size) {
  std::vector<unsigned char> flags(size / getpagesize());
  mincore(const_cast<char*>(start), size, flags.data());
  const auto resident = flags | std::views::transform([](auto flag) { return (flag & 1) != 0; });
  return {resident.begin(), resident.end()};
}

void mark_pages_cold(char* start, Bytes size) {
  constexpr int kCold = 20;
  madvise(start, size, kCold);
}

Bytes cold_bytes() {
  Bytes cold = 0, referenced = 0;
  for_each_line("/proc/thread-self/smaps", [&](std::string_view line) {
    if (const auto size = number_after("Referenced:", line)) referenced = *size;
    if (const auto size = number_after("Anonymous:", line)) cold += excess(*size, referenced);
  });
  return cold * kKiB;
}

namespace page_map {
namespace {

constexpr std::uint64_t kPresent = 1ULL << 63;
constexpr std::uint64_t kSwapped = 1ULL << 62;
constexpr std::uint64_t kOfFile = 1ULL << 61;

constinit std::atomic<int> g_descriptor{-1};
constinit std::atomic<pid_t> g_opened_in{0};

bool is_own(std::uint64_t entry) { return (entry & (kPresent | kSwapped)) && !(entry & kOfFile); }

// A page that cannot be read about is taken for one of the mapping's own.
template <class Visit>
void for_each_entry(const char* start, Bytes size, Visit visit) {
  const Bytes page = getpagesize();
  std::uint64_t buffer[2048];
  for (Bytes at = 0; at < size; at += std::size(buffer) * page) {
    const std::span entries(buffer, std::min<Bytes>(std::size(buffer), (size - at) / page));
    const off_t offset = reinterpret_cast<uintptr_t>(start + at) / page * sizeof buffer[0];
    const ssize_t count = pread(g_descriptor, buffer, entries.size_bytes(), offset);
    if (count != static_cast<ssize_t>(entries.size_bytes())) std::ranges::fill(entries, kPresent);
    std::ranges::for_each(entries, visit);
  }
}

}  // namespace

void open() {
  with_own_files([] {
    if (g_opened_in.exchange(getpid()) == getpid()) return;
    g_descriptor = renumbered_high(::open("/proc/thread-self/pagemap", O_RDONLY | O_CLOEXEC));
  });
}

bool is_open() { return g_descriptor >= 0; }

Bytes own_bytes(const char* start, Bytes size) {
  Bytes pages = 0;
  for_each_entry(start, size, [&](std::uint64_t entry) { pages += is_own(entry); });
  return pages * getpagesize();
}

bool has_any_page(const char* start, Bytes size) {
  bool any = false;
  for_each_entry(start, size, [&](std::uint64_t entry) { any |= (entry & kPresent) != 0; });
  return any;
}

bool is_mapped(const char* address) { return is_open() && has_any_page(address, getpagesize()); }

std::vector<bool> mapped_pages(const char* start, Bytes size) {
  std::vector<bool> mapped;
  for_each_entry(start, size, [&](std::uint64_t entry) { mapped.push_back(entry & kPresent); });
  return mapped;
}

void for_each_stretch_of_file(char* start, Bytes size, FunctionRef<void(char*, Bytes)> visit) {
  const Bytes page = getpagesize();
  char *first = start, *at = start;
  bool has_pages = false;
  for_each_entry(start, size, [&](std::uint64_t entry) {
    if (is_own(entry)) {
      if (has_pages) visit(first, at - first);
      first = at + page;
    }
    has_pages = !is_own(entry) && (has_pages || (entry & kPresent));
    at += page;
  });
  if (has_pages) visit(first, at - first);
}

void unmap_pages_of_files(char* start, Bytes size) {
  for_each_stretch_of_file(
      start, size, [](char* first, Bytes length) { madvise(first, length, MADV_DONTNEED); });
}

}  // namespace page_map
}  // namespace oversub::host
