#include "host/interpose.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "base/loaded_library.h"

namespace oversub::host {
namespace {

constinit std::mutex g_visiting;

bool is_ours(const LoadedLibrary& library) { return library.file_name().starts_with("liboversub"); }

bool is_programs(const LoadedLibrary& library) {
  return !is_ours(library) && !library.file_name().starts_with("ld-");
}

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
    if (!is_programs(library)) return;
    library.for_each_slot([&](std::string_view, void** slot) {
      const auto replacement = replacements.find(*slot);
      if (replacement != replacements.end()) library.write(slot, replacement->second);
    });
  });
}

void hold_off_redirection() { g_visiting.lock(); }

void allow_redirection() { g_visiting.unlock(); }

void redirect_bound_calls(std::span<void* const> functions, void* replacement) {
  const auto count_loads = [] {
    unsigned long long loads = 0;
    const auto read = [](dl_phdr_info* first, std::size_t, void* out) {
      return *static_cast<decltype(loads)*>(out) = first->dlpi_adds, 1;
    };
    return dl_iterate_phdr(read, &loads), loads;
  };
  std::unique_lock lock(g_visiting);
  const auto loads = count_loads();
  lock.unlock();
  // This waits for a library that is being loaded, whose slots must not be protected meanwhile.
  Dl_info unused;
  dladdr(replacement, &unused);
  lock.lock();
  LoadedLibrary::for_each([&](const LoadedLibrary& library) {
    if (!is_programs(library) || count_loads() != loads) return;
    library.for_each_slot([&](std::string_view, void** slot) {
      if (std::ranges::count(functions, *slot) > 0) library.write(slot, replacement);
    });
  });
}

}  // namespace oversub::host
