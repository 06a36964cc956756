#pragma once

#include <cstdint>
#include <string>

namespace oversub::insight {

// The function that holds an address of that ELF file, as it is spelled there, or "". Unlike
// dladdr, it knows the functions that are not exported.
std::string function_at(const std::string& path, std::uintptr_t address);

// "ns::step" for a C++ function's symbol, without its parameters; any other as it is.
std::string demangled(const std::string& symbol);

}  // namespace oversub::insight
