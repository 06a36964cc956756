#include "entry/frameworks/jump_slots.h"

#include <dlfcn.h>

#include <optional>

#include "base/loaded_library.h"

namespace oversub {

bool redirect_import(std::string_view library, const char* symbol, void* replacement,
                     void** original) {
  std::optional<LoadedLibrary> loaded;
  void** slot = nullptr;
  LoadedLibrary::for_each([&](const LoadedLibrary& each) {
    if (!loaded && each.file_name() == library) loaded = each;
  });
  if (!loaded) return false;
  loaded->for_each_slot([&](std::string_view name, void** place) {
    if (!slot && name == symbol) slot = place;
  });
  if (!slot) return false;
  if (*slot == replacement) return true;

  // A slot that is not bound yet points into the library itself, and would overwrite ours when
  // used.
  Dl_info target;
  const bool bound = dladdr(*slot, &target) && target.dli_fname != loaded->path();
  *original = bound ? *slot : dlsym(dlopen(loaded->path().data(), RTLD_LAZY | RTLD_NOLOAD), symbol);
  return *original && loaded->write(slot, replacement);
}

}  // namespace oversub
