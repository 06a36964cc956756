#include "frameworks/jump_slots.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <optional>
#include <span>

namespace oversub {
namespace {

std::optional<dl_phdr_info> find_library(std::string_view file) {
  struct Search {
    std::string_view file;
    std::optional<dl_phdr_info> found;
  } search{file, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* data) {
        auto& state = *static_cast<Search*>(data);
        const std::string_view path = library->dlpi_name;
        if (path.substr(path.rfind('/') + 1) == state.file) state.found = *library;
        return state.found ? 1 : 0;
      },
      &search);
  return search.found;
}

const ElfW(Phdr) * find_segment(const dl_phdr_info& library, unsigned type) {
  for (const auto& segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (segment.p_type == type) return &segment;
  }
  return nullptr;
}

void** find_slot(const dl_phdr_info& library, const char* symbol) {
  const auto* dynamic = find_segment(library, PT_DYNAMIC);
  if (!dynamic) return nullptr;
  const auto value_of = [&](int tag) -> std::uintptr_t {
    auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + dynamic->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
  };
  // glibc has made these addresses absolute.
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(value_of(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(value_of(DT_STRTAB));
  const std::span relocations(reinterpret_cast<const ElfW(Rela)*>(value_of(DT_JMPREL)),
                              value_of(DT_PLTRELSZ) / sizeof(ElfW(Rela)));
  for (const auto& relocation : relocations) {
    if (std::strcmp(names + symbols[ELF64_R_SYM(relocation.r_info)].st_name, symbol) == 0) {
      return reinterpret_cast<void**>(library.dlpi_addr + relocation.r_offset);
    }
  }
  return nullptr;
}

bool write_slot(const dl_phdr_info& library, void** slot, void* value) {
  const std::uintptr_t page_size = getpagesize();
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(slot) / page_size * page_size;
  const auto* relro = find_segment(library, PT_GNU_RELRO);
  const std::uintptr_t start = relro ? library.dlpi_addr + relro->p_vaddr : 0;
  const bool read_only =
      relro && page + page_size > start && page + page_size <= start + relro->p_memsz;
  const auto protect = [&](int flags) {
    return mprotect(reinterpret_cast<void*>(page), page_size, flags) == 0;
  };
  if (read_only && !protect(PROT_READ | PROT_WRITE)) return false;
  std::atomic_ref(*slot).store(value);
  if (read_only) protect(PROT_READ);
  return true;
}

}  // namespace

bool redirect_import(std::string_view library, const char* symbol, void* replacement,
                     void** original) {
  const auto loaded = find_library(library);
  void** slot = loaded ? find_slot(*loaded, symbol) : nullptr;
  if (!slot) return false;
  if (*slot == replacement) return true;

  // A slot that is not bound yet points into the library itself, and would overwrite ours when
  // used.
  Dl_info target;
  const bool bound =
      dladdr(*slot, &target) && std::strcmp(target.dli_fname, loaded->dlpi_name) != 0;
  *original = bound ? *slot : dlsym(dlopen(loaded->dlpi_name, RTLD_LAZY | RTLD_NOLOAD), symbol);
  return *original && write_slot(*loaded, slot, replacement);
}

}  // namespace oversub
