#pragma once

#include <string_view>

// Lines for the user, on stderr. Each is one write(2), needs no lock and allocates nothing.
namespace oversub {

void set_quiet(bool quiet);

// Progress, which --quiet hides.
void notice(std::string_view text);

// Something went wrong: always shown.
void alert(std::string_view text);

}  // namespace oversub
