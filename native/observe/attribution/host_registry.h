#pragma once

#include <map>
#include <string_view>

#include "observe/attribution/origin.h"
#include "observe/attribution/registry.h"

// Who holds what on the host: large arrays, pinned buffers, and for the trace a sample of the small
// blocks. Thread-safe.
namespace oversub::attribution {

// Makes the table, and so registers its fork handlers.
void prepare_host_registry();

void add_pinned(const void* start, Bytes size, const Origin& origin, CUcontext context);
void remove_pinned(const void* start);
void remove_pinned_of(CUcontext context);

std::map<std::string_view, Bytes> pinned_by_library();
std::deque<Holder> host_holders();

}  // namespace oversub::attribution
