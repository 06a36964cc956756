#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "base/function_ref.h"

namespace oversub::host {

// A file as /proc/self/maps names it, which on some filesystems is not as stat does. 0 for none.
struct MappedFile {
  std::uint64_t device = 0, inode = 0;
  bool operator==(const MappedFile&) const = default;
};

struct Mapping {
  enum class Kind { kAnonymous, kFile, kAioRing, kIoUring, kOther };

  char* start;
  Bytes size;
  int protection;
  bool is_shared;
  Kind kind;
  MappedFile file;
  Bytes offset;
};

// The address space as the kernel has it. The program may have protected, unmapped or replaced any
// part of an array, so nothing is mapped over one but by this.
class Mappings {
 public:
  Mappings();

  // Reads them again without allocating. False if that fails, or if they have become many more.
  [[nodiscard]] bool refresh();

  // Each is cut to the range.
  void for_each_in(char* start, Bytes size, FunctionRef<void(const Mapping&)> visit) const;
  const std::vector<Mapping>& all() const { return all_; }
  bool is_complete() const { return is_complete_; }

 private:
  std::vector<Mapping> all_;
  std::size_t count_ = 0;
  bool is_complete_ = false;
};

MappedFile file_mapped_at(const char* address);

// Since mlockall.
bool locks_new_mappings();

// By mlock or mlockall.
bool has_locked_page(char* start, Bytes size);

}  // namespace oversub::host
