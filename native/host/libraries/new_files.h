#pragma once

namespace oversub::host {

// From now on, each file that the program creates in RAM (on tmpfs, or with memfd_create) is
// reported in the budget's header, for `RamFiles`.
void interpose_file_creation();

}  // namespace oversub::host
