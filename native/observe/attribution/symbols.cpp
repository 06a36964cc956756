#include "observe/attribution/symbols.h"

#include <cxxabi.h>
#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>

#include "base/descriptor.h"

namespace oversub::attribution {
namespace {

// Reads rather than maps, so that a file which is cut short meanwhile cannot raise SIGBUS.
class ElfFile {
 public:
  explicit ElfFile(const std::string& path) : file_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (!read(0, header_) || std::memcmp(header_.e_ident, ELFMAG, SELFMAG) != 0) header_ = {};
  }
  std::string function_at(std::uintptr_t address, Elf64_Word kind_of_table) const {
    for (unsigned index = 0; index < header_.e_shnum; ++index) {
      const Elf64_Shdr table = section(index);
      if (table.sh_type != kind_of_table) continue;
      const auto symbol = find(table, address);
      if (!symbol) break;
      std::array<char, 512> name{};
      read(section(table.sh_link).sh_offset + symbol->st_name, name);
      return {name.data(), strnlen(name.data(), name.size())};
    }
    return "";
  }

 private:
  // A short read leaves the rest as it was.
  template <class Value>
  bool read(std::uint64_t offset, Value& value) const {
    return pread(file_.get(), &value, sizeof value, static_cast<off_t>(offset)) > 0;
  }

  Elf64_Shdr section(unsigned index) const {
    Elf64_Shdr found{};
    read(header_.e_shoff + index * sizeof found, found);
    return found;
  }

  std::optional<Elf64_Sym> find(const Elf64_Shdr& table, std::uintptr_t address) const {
    using Batch = std::array<Elf64_Sym, 2048>;
    const auto batch = std::make_unique<Batch>();
    const std::uint64_t count = table.sh_size / sizeof(Elf64_Sym);
    for (std::uint64_t index = 0; index < count; ++index) {
      const std::size_t slot = index % batch->size();
      if (slot == 0 && !read(table.sh_offset + index * sizeof(Elf64_Sym), *batch)) break;
      const Elf64_Sym& symbol = (*batch)[slot];
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && address - symbol.st_value < symbol.st_size) {
        return symbol;
      }
    }
    return std::nullopt;
  }

  const Descriptor file_;
  Elf64_Ehdr header_{};
};

}  // namespace

std::string function_at(const std::string& path, std::uintptr_t address) {
  const ElfFile file(path);
  const std::string name = file.function_at(address, SHT_SYMTAB);
  return name.empty() ? file.function_at(address, SHT_DYNSYM) : name;
}

std::string demangled(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return symbol;
  const std::unique_ptr<char, decltype(&std::free)> full(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  if (!full) return symbol;
  std::string name = full.get();
  int depth = 0;
  for (std::size_t at = name.rfind(')') + 1; at-- > 0;) {
    depth += (name[at] == ')') - (name[at] == '(');
    if (depth == 0) name.resize(std::exchange(at, 0));
  }
  return name.starts_with("void ") ? name.substr(5) : name;
}

}  // namespace oversub::attribution
