#include <elf.h>

#include <cstring>

#include "model/module.h"

namespace sim {
namespace {

void append(std::string& bytes, const auto&... values) {
  (bytes.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

// Each has a format, a name and a number. The compiler lists the last parameter first.
std::string attributes_of(const Function& function) {
  std::string bytes;
  append(bytes, uint8_t{3}, uint8_t{0x19}, uint16_t(function.argument_size()));
  for (size_t index = function.parameters.size(); index-- > 0;) {
    const auto [offset, size] = function.parameters[index];
    const bool is_large = function.argument_size() > 4096;
    append(bytes, uint8_t{4}, uint8_t(is_large ? 0x45 : 0x17), uint16_t{12}, uint32_t{0},
           uint16_t(index), uint16_t(offset), uint32_t(is_large ? size : size << 18 | 0x1f000));
  }
  return bytes;
}

}  // namespace

std::string make_cubin(const Module& module) {
  std::string cubin(sizeof(Elf64_Ehdr), 0), names(1, 0);
  std::vector<Elf64_Shdr> sections(1);
  const auto add = [&](Elf64_Word name, const std::string& contents) {
    sections.push_back({.sh_name = name, .sh_offset = cubin.size(), .sh_size = contents.size()});
    cubin += contents;
  };
  for (const auto& function : module.functions) {
    add(names.size(), attributes_of(*function));
    names += ".nv.info." + function->name + '\0';
  }
  add(0, names);
  const Elf64_Ehdr header{.e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64},
                          .e_shoff = cubin.size(),
                          .e_shnum = Elf64_Half(sections.size()),
                          .e_shstrndx = Elf64_Half(sections.size() - 1)};
  std::memcpy(cubin.data(), &header, sizeof header);
  for (const Elf64_Shdr& section : sections) append(cubin, section);
  return cubin;
}

}  // namespace sim
