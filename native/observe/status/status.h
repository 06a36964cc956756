#pragma once

#include <string>

// Publishes what this process is doing, for `oversub top`.
namespace oversub::status {

// Makes a page in `folder`, and keeps it current from a thread of its own. Later calls do nothing,
// except in a forked child, which has no page until it calls this too. It never fails: a process
// that cannot have a page is merely not shown.
void start(const std::string& folder);

}  // namespace oversub::status
