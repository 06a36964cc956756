#include "base/loaded_library.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace oversub {

void LoadedLibrary::for_each(FunctionRef<void(const LoadedLibrary&)> visit) {
  dl_iterate_phdr(
      [](dl_phdr_info* loaded, std::size_t, void* data) {
        (*static_cast<decltype(visit)*>(data))(LoadedLibrary(*loaded));
        return 0;
      },
      &visit);
}

LoadedLibrary::LoadedLibrary(const dl_phdr_info& loaded)
    : path_(loaded.dlpi_name),
      base_(loaded.dlpi_addr),
      segments_(loaded.dlpi_phdr, loaded.dlpi_phnum) {}

std::optional<std::uintptr_t> LoadedLibrary::offset_of(const void* address) const {
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - base_;
  for (const auto& segment : segments_) {
    if (segment.p_type == PT_LOAD && offset - segment.p_vaddr < segment.p_memsz) return offset;
  }
  return std::nullopt;
}

std::uintptr_t LoadedLibrary::entry(int tag) const {
  const auto dynamic = std::ranges::find(segments_, PT_DYNAMIC, &ElfW(Phdr)::p_type);
  if (dynamic == segments_.end()) return 0;
  auto* each = reinterpret_cast<const ElfW(Dyn)*>(base_ + dynamic->p_vaddr);
  while (each->d_tag != DT_NULL && each->d_tag != tag) ++each;
  return each->d_tag == tag ? each->d_un.d_val : 0;
}

// glibc makes these addresses absolute, unless the section is read-only.
template <class Item>
Item* LoadedLibrary::table(int tag) const {
  const std::uintptr_t address = entry(tag);
  return reinterpret_cast<Item*>(address && address < base_ ? base_ + address : address);
}

// A name has an entry for each of its versions.
void LoadedLibrary::for_each_definition(std::string_view name,
                                        FunctionRef<void(ElfW(Sym) &)> visit) const {
  auto* symbols = table<ElfW(Sym)>(DT_SYMTAB);
  const auto* names = table<const char>(DT_STRTAB);
  const auto consider = [&](ElfW(Sym) & symbol) {
    const bool is_function = ELF64_ST_TYPE(symbol.st_info) == STT_FUNC;
    if (is_function && symbol.st_shndx != SHN_UNDEF && name == names + symbol.st_name) {
      visit(symbol);
    }
  };
  if (const auto* words = table<const std::uint32_t>(DT_GNU_HASH)) {
    const std::uint32_t bucket_count = words[0], first_symbol = words[1];
    const std::uint32_t *buckets = words + 4 + 2 * words[2], *chain = buckets + bucket_count;
    std::uint32_t hash = 5381;
    for (const char letter : name) hash = hash * 33 + letter;
    for (std::uint32_t index = buckets[hash % bucket_count]; index != 0; ++index) {
      consider(symbols[index]);
      if (chain[index - first_symbol] & 1) break;
    }
  } else if (const auto* old_words = table<const std::uint32_t>(DT_HASH)) {
    std::ranges::for_each(std::span(symbols, old_words[1]), consider);
  }
}

void* LoadedLibrary::definition(std::string_view name) const {
  constexpr ElfW(Half) kOldVersion = 0x8000;
  const auto* versions = table<const ElfW(Half)>(DT_VERSYM);
  void* found = nullptr;
  for_each_definition(name, [&](ElfW(Sym) & symbol) {
    if (found && versions && (versions[&symbol - table<ElfW(Sym)>(DT_SYMTAB)] & kOldVersion))
      return;
    found = reinterpret_cast<void*>(base_ + symbol.st_value);
  });
  return found;
}

void LoadedLibrary::redefine(std::string_view name, void* replacement) const {
  const auto current = reinterpret_cast<std::uintptr_t>(definition(name));
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(replacement) - base_;
  for_each_definition(name, [&](ElfW(Sym) & symbol) {
    if (base_ + symbol.st_value != current) return;
    write(reinterpret_cast<void**>(&symbol.st_value), reinterpret_cast<void*>(offset));
  });
}

void LoadedLibrary::for_each_slot(FunctionRef<void(std::string_view, void**)> visit) const {
  const auto* symbols = table<const ElfW(Sym)>(DT_SYMTAB);
  const auto* names = table<const char>(DT_STRTAB);
  const std::span calls(table<const ElfW(Rela)>(DT_JMPREL),
                        entry(DT_PLTRELSZ) / sizeof(ElfW(Rela)));
  const std::span data(table<const ElfW(Rela)>(DT_RELA), entry(DT_RELASZ) / sizeof(ElfW(Rela)));
  for (const auto relocations : {calls, data.subspan(entry(DT_RELACOUNT))}) {
    for (const auto& each : relocations) {
      const auto kind = ELF64_R_TYPE(each.r_info);
      if (kind != R_X86_64_JUMP_SLOT && kind != R_X86_64_GLOB_DAT && kind != R_X86_64_64) continue;
      if (each.r_offset % sizeof(void*) != 0) continue;
      visit(names + symbols[ELF64_R_SYM(each.r_info)].st_name,
            reinterpret_cast<void**>(base_ + each.r_offset));
    }
  }
}

int LoadedLibrary::protection_at(std::uintptr_t page) const {
  int protection = 0;
  for (const auto& segment : segments_) {
    const std::uintptr_t start = base_ + segment.p_vaddr, end = start + segment.p_memsz;
    if (page + getpagesize() <= start || page >= end) continue;
    if (segment.p_type == PT_GNU_RELRO && page + getpagesize() <= end) return PROT_READ;
    if (segment.p_type != PT_LOAD) continue;
    protection |= PROT_READ | (segment.p_flags & PF_W ? PROT_WRITE : 0) |
                  (segment.p_flags & PF_X ? PROT_EXEC : 0);
  }
  return protection;
}

bool LoadedLibrary::write(void** slot, void* value) const {
  const std::uintptr_t size = getpagesize();
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(slot) / size * size;
  const int usual = protection_at(page);
  const auto protect = [&](int protection) {
    return (usual & PROT_WRITE) || mprotect(reinterpret_cast<void*>(page), size, protection) == 0;
  };
  if (!protect(usual | PROT_WRITE)) return false;
  std::atomic_ref(*slot).store(value);
  protect(usual);
  return true;
}

}  // namespace oversub
