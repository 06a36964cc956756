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

// Calls `visit(std::string_view)` for each line of an open file.
template <class Visit>
void for_each_line_in(int fd, Visit visit) {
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
}

// Returns false if the file cannot be opened. `visit` may run on another thread.
template <class Visit>
bool for_each_line(const char* path, Visit visit) {
  int fd;
  with_brief_files([&] {
    if ((fd = open(path, O_RDONLY | O_CLOEXEC)) < 0) return;
    for_each_line_in(fd, [&](std::string_view line) { visit(line); });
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

}  // namespace oversub
