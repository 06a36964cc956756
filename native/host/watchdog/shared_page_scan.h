#pragma once

// The thread that finds which pages the budget's processes share, and what their descendants
// without oversub hold. Every member has one, and that of the first to answer does the work.
namespace oversub::host {

bool start_census();

}  // namespace oversub::host
