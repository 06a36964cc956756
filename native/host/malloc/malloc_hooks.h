#pragma once

#include <string>

// Decides, inside malloc, where each large block goes.
namespace oversub::host {

// Start the watchdog first. `folder` is empty if there is nowhere to spill. False if that
// cannot be done.
bool hook_malloc(const std::string& folder);

bool malloc_is_hooked();
// While tracing they stay hooked, to be sampled.
void hook_small_mallocs(bool hooked);

}  // namespace oversub::host
