#pragma once

#include <string>

// Decides, inside malloc, where each large block goes.
namespace oversub::host {

// Attaches to the preloaded library; false if there is none. Start the watchdog first. `folder` is
// empty if there is nowhere to spill.
bool hook_malloc(const std::string& folder);

bool malloc_is_hooked();
void hook_small_mallocs(bool hooked);

}  // namespace oversub::host
