#include "host/arrays/mappings.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "base/proc_file.h"

namespace oversub::host {
namespace {

Mapping::Kind kind_of(std::string_view name, const MappedFile& file) {
  using enum Mapping::Kind;
  if (name.starts_with("/[aio]")) return kAioRing;
  if (name.ends_with("[io_uring]")) return kIoUring;
  if (file.inode != 0) return kFile;
  return name.empty() || name == "[heap]" || name.starts_with("[anon:") ? kAnonymous : kOther;
}

// "7f00-7f10 rw-p 00000000 fe:00 1234   name"
Mapping parse(std::string_view line) {
  const auto take = [&](char separator) {
    const std::string_view field = line.substr(0, line.find(separator));
    line.remove_prefix(std::min(field.size() + 1, line.size()));
    return field;
  };
  const auto number = [&](char separator, int base) {
    return number_after("", take(separator), base).value_or(0);
  };
  const std::uint64_t start = number('-', 16), end = number(' ', 16);
  const std::string_view rights = take(' ');
  const Bytes offset = number(' ', 16);
  const std::uint64_t major = number(':', 16), minor = number(' ', 16);
  const MappedFile file{major << 32 | minor, number(' ', 10)};
  line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
  const auto has = [&](char letter, int flag) {
    return rights.find(letter) != rights.npos ? flag : 0;
  };
  return {.start = reinterpret_cast<char*>(start),
          .size = end - start,
          .protection = has('r', PROT_READ) | has('w', PROT_WRITE) | has('x', PROT_EXEC),
          .is_shared = rights.ends_with('s'),
          .kind = kind_of(line, file),
          .file = file,
          .offset = offset};
}

}  // namespace

Mappings::Mappings() {
  do all_.reserve(count_ + count_ / 4 + 512);
  while (!refresh() && count_ > all_.size());
}

bool Mappings::refresh() {
  all_.clear();
  count_ = 0;
  bool read;
  // The program may have no descriptor to spare.
  with_own_files([&] {
    read = for_each_line("/proc/thread-self/maps", [&](std::string_view line) {
      if (++count_ <= all_.capacity()) all_.push_back(parse(line));
    });
  });
  return is_complete_ = read && count_ > 0 && count_ == all_.size();
}

void Mappings::for_each_in(char* start, Bytes size, FunctionRef<void(const Mapping&)> visit) const {
  const auto end_of = [](const Mapping& each) { return each.start + each.size; };
  auto each = std::ranges::upper_bound(all_, start, {}, end_of);
  for (; each != all_.end() && each->start < start + size; ++each) {
    Mapping part = *each;
    part.start = std::max(start, each->start);
    part.size = std::min(start + size, end_of(*each)) - part.start;
    part.offset += part.start - each->start;
    visit(part);
  }
}

MappedFile file_mapped_at(const char* address) {
  MappedFile file;
  with_own_files([&] {
    for_each_line("/proc/thread-self/maps", [&](std::string_view line) {
      if (number_after("", line, 16) == reinterpret_cast<uintptr_t>(address))
        file = parse(line).file;
    });
  });
  return file;
}

bool locks_new_mappings() {
  void* trial = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (trial == MAP_FAILED) return false;
  const bool is_locked = has_locked_page(static_cast<char*>(trial), 1);
  munmap(trial, 1);
  return is_locked;
}

bool has_locked_page(char* start, Bytes size) {
  return msync(start, size, MS_INVALIDATE) != 0 && errno == EBUSY;
}

}  // namespace oversub::host
