#pragma once

#include <string_view>

namespace oversub {

// Sends the calls that one loaded library makes to `symbol` to `replacement`, having set `original`
// to where they went. False if the library is not loaded or does not import that symbol.
bool redirect_import(std::string_view library, const char* symbol, void* replacement,
                     void** original);

}  // namespace oversub
