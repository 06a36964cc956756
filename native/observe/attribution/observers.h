#pragma once

// Each adds the hook's observers for one family of driver calls.
namespace oversub::insight {

void watch_allocations();
void watch_code_loads();

}  // namespace oversub::insight
