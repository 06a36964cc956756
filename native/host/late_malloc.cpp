#include "host/late_malloc.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ledger/exemption.h"

namespace oversub::host {
namespace {

// Those that release come first, so that no block is seen to be born and not to die.
constexpr const char* kCalls[] = {"free",     "realloc",       "malloc",        "calloc",
                                  "memalign", "aligned_alloc", "posix_memalign"};
// A refusal would abort these, or leave a GPU context broken.
constexpr std::string_view kLeftAlone[] = {"/ld-",      "/libc.so",   "/libpthread", "/libcuda.so",
                                           "/libcupti", "/libnvidia", "/libgomp",    "/liboversub"};

constinit void* g_shim_library = nullptr;

// Every replacement of malloc replaces this call too.
bool uses_plain_malloc(void* scope) {
  static void* const libc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
  return libc && dlsym(libc, "malloc_usable_size") == dlsym(scope, "malloc_usable_size");
}

class Library {
 public:
  explicit Library(const dl_phdr_info& loaded)
      : base_(loaded.dlpi_addr), segments_(loaded.dlpi_phdr, loaded.dlpi_phnum) {}

  void redirect() const {
    const auto* symbols = table<ElfW(Sym)>(DT_SYMTAB);
    const auto* names = table<char>(DT_STRTAB);
    std::vector<void**> slots[std::size(kCalls)];
    for (const auto& [start, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
      for (const auto& each :
           std::span(table<ElfW(Rela)>(start), entry(size) / sizeof(ElfW(Rela)))) {
        const auto kind = ELF64_R_TYPE(each.r_info);
        if (kind != R_X86_64_JUMP_SLOT && kind != R_X86_64_GLOB_DAT) continue;
        const auto& symbol = symbols[ELF64_R_SYM(each.r_info)];
        if (symbol.st_shndx != SHN_UNDEF) continue;
        const auto call = std::ranges::find(kCalls, std::string_view(names + symbol.st_name));
        if (call == std::end(kCalls)) continue;
        slots[call - kCalls].push_back(reinterpret_cast<void**>(base_ + each.r_offset));
      }
    }
    for (std::size_t call = 0; call < std::size(kCalls); ++call) {
      for (void** slot : slots[call]) write(slot, dlsym(g_shim_library, kCalls[call]));
    }
  }

 private:
  const ElfW(Phdr) * segment(unsigned type) const {
    const auto found = std::ranges::find(segments_, type, &ElfW(Phdr)::p_type);
    return found == segments_.end() ? nullptr : &*found;
  }

  std::uintptr_t entry(int tag) const {
    const auto* dynamic = segment(PT_DYNAMIC);
    if (!dynamic) return 0;
    auto* each = reinterpret_cast<const ElfW(Dyn)*>(base_ + dynamic->p_vaddr);
    while (each->d_tag != DT_NULL && each->d_tag != tag) ++each;
    return each->d_tag == tag ? each->d_un.d_val : 0;
  }

  // glibc makes these addresses absolute, unless the section is read-only.
  template <class Item>
  const Item* table(int tag) const {
    const std::uintptr_t address = entry(tag);
    return reinterpret_cast<const Item*>(address < base_ ? base_ + address : address);
  }

  void write(void** slot, void* function) const {
    const std::uintptr_t size = getpagesize();
    const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(slot) / size * size;
    const auto* relro = segment(PT_GNU_RELRO);
    const std::uintptr_t start = relro ? base_ + relro->p_vaddr : 0;
    const bool read_only = relro && page + size > start && page + size <= start + relro->p_memsz;
    if (read_only && mprotect(reinterpret_cast<void*>(page), size, PROT_READ | PROT_WRITE)) return;
    std::atomic_ref(*slot).store(function);
    if (read_only) mprotect(reinterpret_cast<void*>(page), size, PROT_READ);
  }

  std::uintptr_t base_;
  std::span<const ElfW(Phdr)> segments_;
};

struct Listing {
  unsigned long long loads = 0;
  unsigned long long unloads = 0;
  std::vector<std::pair<std::string, dl_phdr_info>> libraries;
};

// Empty if nothing has been loaded since those counts.
Listing list_libraries(unsigned long long loads, unsigned long long unloads) {
  Listing listing{loads, unloads};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* data) {
        auto& found = *static_cast<Listing*>(data);
        if (found.libraries.empty() && found.loads == library->dlpi_adds) return 1;
        found.loads = library->dlpi_adds;
        found.unloads = library->dlpi_subs;
        found.libraries.emplace_back(library->dlpi_name, *library);
        return 0;
      },
      &listing);
  return listing;
}

void redirect_library(const std::string& path, const dl_phdr_info& listed) {
  // This waits for a load that another thread has under way, and holds off an unload.
  void* handle = dlopen(path.empty() ? nullptr : path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return;
  link_map* map = nullptr;
  const bool is_same =
      dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 && map->l_addr == listed.dlpi_addr;
  if (is_same && uses_plain_malloc(handle)) Library(listed).redirect();
  dlclose(handle);
}

}  // namespace

bool load_shim() {
  if (g_shim_library) return true;
  Dl_info self;
  if (!uses_plain_malloc(RTLD_DEFAULT) || !dladdr(reinterpret_cast<void*>(&load_shim), &self)) {
    return false;
  }
  const std::string path = self.dli_fname;
  // Global, for `hook_malloc` to find it. It comes after the C library, so it replaces nothing.
  g_shim_library = dlopen((path.substr(0, path.rfind('/') + 1) + "liboversub_malloc.so").c_str(),
                          RTLD_NOW | RTLD_GLOBAL);
  return g_shim_library;
}

void redirect_mallocs() {
  if (!g_shim_library) return;
  const Exemption exemption;
  static unsigned long long loads = 0, unloads = 0;
  static auto& seen = *new std::set<std::pair<std::string, std::uintptr_t>>;
  const Listing listing = list_libraries(loads, unloads);
  loads = listing.loads;
  // A library may have been loaded again at the same address.
  if (std::exchange(unloads, listing.unloads) != listing.unloads) seen.clear();
  for (const auto& [path, library] : listing.libraries) {
    const auto is_named = [&](std::string_view name) { return path.find(name) != path.npos; };
    if (std::ranges::any_of(kLeftAlone, is_named)) continue;
    if (seen.emplace(path, library.dlpi_addr).second) redirect_library(path, library);
  }
}

}  // namespace oversub::host
