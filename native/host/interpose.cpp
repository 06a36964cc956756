#include "host/interpose.h"

#include <dlfcn.h>

#include <unordered_map>

#include "base/loaded_library.h"

namespace oversub::host {
namespace {

bool is_ours(const LoadedLibrary& library) { return library.file_name().starts_with("liboversub"); }

void with_first_definition(const char* name, FunctionRef<void(const LoadedLibrary&, void*)> use) {
  bool found = false;
  LoadedLibrary::for_each([&](const LoadedLibrary& library) {
    void* function = found || is_ours(library) ? nullptr : library.definition(name);
    if (!function) return;
    found = true;
    use(library, function);
  });
}

}  // namespace

void interpose(std::span<const Interposition> functions) {
  std::unordered_map<void*, void*> replacements;
  // One replacement may call several originals, so all are found first.
  for (const Interposition& function : functions) {
    if (!function.original) continue;
    with_first_definition(function.name, [&](const LoadedLibrary&, void* original) {
      *function.original = original;
      replacements.emplace(original, function.replacement);
    });
  }
  for (const Interposition& function : functions) {
    with_first_definition(function.name, [&](const LoadedLibrary& library, void* original) {
      if (replacements.contains(original)) library.redefine(function.name, function.replacement);
    });
  }
  // A library that another thread is loading is listed before it is ready. This waits for it.
  dlclose(dlopen(nullptr, RTLD_LAZY));
  LoadedLibrary::for_each([&](const LoadedLibrary& library) {
    if (is_ours(library) || library.file_name().starts_with("ld-")) return;
    library.for_each_slot([&](std::string_view, void** slot) {
      const auto replacement = replacements.find(*slot);
      if (replacement != replacements.end()) library.write(slot, replacement->second);
    });
  });
}

}  // namespace oversub::host
