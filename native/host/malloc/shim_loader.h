#pragma once

#include "host/malloc/preload/shim.h"

namespace oversub::host {

struct AttachedShim {
  Shim* shim = nullptr;  // null if malloc is a sanitizer's, or is part of the interpreter
  // It was not preloaded, so the program may hold the address of the allocator's own `free`.
  bool is_late = false;
};

// Puts the shim in front of the allocator by every route: also where it was not preloaded, and for
// callers that ask the C library itself for `free`. Call it once.
AttachedShim attach_shim();

}  // namespace oversub::host
