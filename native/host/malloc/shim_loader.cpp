#include "host/malloc/shim_loader.h"

#include <dlfcn.h>

#include <string>

#include "base/loaded_library.h"
#include "host/interpose.h"

namespace oversub::host {
namespace {

void* open_shim(int flags) {
  Dl_info self;
  if (!dladdr(reinterpret_cast<void*>(&open_shim), &self)) return nullptr;
  const std::string path = self.dli_fname;
  return dlopen((path.substr(0, path.rfind('/') + 1) + "liboversub_malloc.so").c_str(), flags);
}

// Its own calls of `free` would go past us.
bool is_malloc_linked_in() {
  bool is_linked_in = false;
  LoadedLibrary::for_each([&](const LoadedLibrary& library) {
    is_linked_in |= library.path().empty() && library.definition("malloc");
  });
  return is_linked_in;
}

}  // namespace

AttachedShim attach_shim() {
  if (dlsym(RTLD_DEFAULT, "__sanitizer_get_allocated_size") || is_malloc_linked_in()) return {};
  const bool is_late = !dlsym(RTLD_DEFAULT, kShimSymbol);
  void* library = is_late ? open_shim(RTLD_NOW) : RTLD_DEFAULT;
  auto* shim = is_late && !library ? nullptr : static_cast<Shim*>(dlsym(library, kShimSymbol));
  if (!shim) return {};

  Allocator& next = shim->next;
  void* unused;
  const auto entry = [&](const char* name, auto& original) {
    using Pointer = std::remove_reference_t<decltype(original)>;
    return Interposition(name, reinterpret_cast<Pointer>(dlsym(library, name)), original);
  };
  const Interposition functions[] = {entry("malloc", next.malloc),
                                     entry("calloc", next.calloc),
                                     entry("realloc", next.realloc),
                                     entry("memalign", next.memalign),
                                     entry("aligned_alloc", unused),
                                     entry("posix_memalign", unused),
                                     entry("malloc_usable_size", next.usable_size),
                                     entry("free", next.free),
                                     {"__libc_free", dlsym(library, "free")},
                                     {"__libc_realloc", dlsym(library, "realloc")}};
  interpose(functions);
  Dl_info allocator;
  shim->next_is_glibc = dladdr(reinterpret_cast<void*>(next.malloc), &allocator) &&
                        std::string_view(allocator.dli_fname).ends_with("/libc.so.6");
  return {shim, is_late};
}

}  // namespace oversub::host
