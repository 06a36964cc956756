#pragma once

#include "common/bytes.h"

// Questions about the pages behind an address range. None allocates, or minds if it is unmapped.
namespace oversub::host {

// In RAM; for a mapped file, in the page cache.
Bytes resident_bytes(const char* start, Bytes size);

class PageMap {
 public:
  PageMap();
  ~PageMap();
  PageMap(const PageMap&) = delete;
  PageMap& operator=(const PageMap&) = delete;

  // Whether a private mapping holds pages that no file has. True if that cannot be told.
  bool has_own_pages(const char* start, Bytes size) const;
  bool has_any_page(const char* start, Bytes size) const;
  bool is_mapped(const char* address) const;

 private:
  int fd_;
};

}  // namespace oversub::host
