#pragma once

#include <link.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "base/function_ref.h"

namespace oversub {

// The dynamic symbols of a loaded library or program, and the places where it keeps the addresses
// of those that it uses.
class LoadedLibrary {
 public:
  // In the order in which the dynamic linker searches them. None is unloaded during a visit.
  static void for_each(FunctionRef<void(const LoadedLibrary&)> visit);

  std::string_view path() const { return path_; }
  std::string_view file_name() const { return path_.substr(path_.rfind('/') + 1); }

  // As in its file. Nothing if the address is not in it.
  std::optional<std::uintptr_t> offset_of(const void* address) const;
  // The function that it exports under this name, or null.
  void* definition(std::string_view name) const;
  // Has the dynamic linker find `replacement` under that name from now on.
  void redefine(std::string_view name, void* replacement) const;

  void for_each_slot(FunctionRef<void(std::string_view symbol, void** slot)> visit) const;
  bool write(void** slot, void* value) const;

 private:
  explicit LoadedLibrary(const dl_phdr_info&);

  std::uintptr_t entry(int tag) const;
  template <class Item>
  Item* table(int tag) const;
  void for_each_definition(std::string_view name, FunctionRef<void(ElfW(Sym) &)> visit) const;
  int protection_at(std::uintptr_t page) const;

  std::string_view path_;
  std::uintptr_t base_;
  std::span<const ElfW(Phdr)> segments_;
};

}  // namespace oversub
