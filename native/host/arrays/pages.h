#pragma once

#include <vector>

#include "base/bytes.h"
#include "base/function_ref.h"

// Questions about the pages behind an address range. None minds if it is unmapped, and only those
// that return a vector allocate.
namespace oversub::host {

// In RAM; for a mapped file, in the page cache.
Bytes resident_bytes(const char* start, Bytes size);
std::vector<bool> resident_pages(const char* start, Bytes size);

// Has Linux (from 5.4) forget that these pages were used, unless a fork shares them.
void mark_pages_cold(char* start, Bytes size);
// The process's anonymous memory that has not been touched since.
Bytes cold_bytes();

// For threads with oversub's own descriptors.
namespace page_map {

// Opens it for good, since that cannot be done after a change of user. Any thread may call this.
void open();
bool is_open();

// In pages that no file has. All of the range, if that cannot be told.
Bytes own_bytes(const char* start, Bytes size);
bool has_any_page(const char* start, Bytes size);
bool is_mapped(const char* address);
std::vector<bool> mapped_pages(const char* start, Bytes size);

// Visits each longest stretch that has pages of a file mapped, and none of its own.
void for_each_stretch_of_file(char* start, Bytes size, FunctionRef<void(char*, Bytes)> visit);

// They stay in the cache. In a private mapping, a write that comes meanwhile would be lost.
void unmap_pages_of_files(char* start, Bytes size);

}  // namespace page_map
}  // namespace oversub::host
