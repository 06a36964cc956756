#pragma once

#include <string>

// The hook: CUPTI's callbacks on every driver call of every library in the process.
namespace oversub::hook {

// Subscribes, if it has not tried already. A failure is kept for `problem`.
void attach(const std::string& cupti_path);
void give_up(const std::string& reason);

// Why the hook cannot be used, or "". Answering a call is undocumented, so this tries it on the
// driver at hand. Needs a current context.
std::string problem();

}  // namespace oversub::hook
