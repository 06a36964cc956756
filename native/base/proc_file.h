#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <optional>
#include <string_view>

#include "base/bytes.h"
#include "base/own_threads.h"

// Reads /proc without allocating, as malloc and the watchdog must.
namespace oversub {

// Calls `visit(std::string_view)`, perhaps on another thread. False if the file cannot be opened.
template <class Visit>
bool for_each_line(const char* path, Visit visit) {
  int fd;
  with_brief_files([&] {
    if ((fd = open(path, O_RDONLY | O_CLOEXEC)) < 0) return;
    char buffer[4096];
    std::size_t kept = 0;
    for (ssize_t count; (count = read(fd, buffer + kept, sizeof buffer - kept)) > 0;) {
      std::string_view text(buffer, kept + count);
      for (std::size_t end; (end = text.find('\n')) != text.npos; text.remove_prefix(end + 1)) {
        visit(text.substr(0, end));
      }
      kept = text.size() == sizeof buffer ? 0 : text.size();
      std::memmove(buffer, text.data(), kept);
    }
    if (kept > 0) visit(std::string_view(buffer, kept));
    close(fd);
  });
  return fd >= 0;
}

// The number in a line such as "Threads:\t4", if the line starts with `key`.
inline std::optional<std::uint64_t> number_after(std::string_view key, std::string_view line,
                                                 int base = 10) {
  if (!line.starts_with(key)) return std::nullopt;
  const std::size_t start = line.find_first_not_of(" \t", key.size());
  std::uint64_t value = 0;
  if (start == line.npos ||
      std::from_chars(line.data() + start, line.data() + line.size(), value, base).ec !=
          std::errc{}) {
    return std::nullopt;
  }
  return value;
}

// All 0 for a process that has gone, or is exiting. Shared pages count in full.
struct MemoryStatus {
  Bytes addresses, resident, anonymous, files, shared, tables, swapped, locked, pinned;
};

inline MemoryStatus read_memory_status(const char* path = "/proc/thread-self/status") {
  MemoryStatus status{};
  const std::pair<std::string_view, Bytes*> fields[] = {
      {"VmSize:", &status.addresses},  {"VmRSS:", &status.resident},
      {"RssAnon:", &status.anonymous}, {"RssFile:", &status.files},
      {"RssShmem:", &status.shared},   {"VmPTE:", &status.tables},
      {"VmSwap:", &status.swapped},    {"VmLck:", &status.locked},
      {"VmPin:", &status.pinned}};
  for_each_line(path, [&](std::string_view line) {
    if (!line.ends_with(" kB")) return;
    for (const auto& [key, field] : fields) {
      if (const auto size = number_after(key, line)) *field = *size * kKiB;
    }
  });
  return status;
}

}  // namespace oversub
