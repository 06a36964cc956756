#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <string_view>

#include "host/watchdog/plan.h"

// The last rungs in a notebook's kernel, where the cell fails and the process lives on. What malloc
// and the watchdog call here neither allocates nor takes a lock.
namespace oversub::host {

// From now on the calling thread runs cells, and `signal` makes one fail.
void run_cells_here(int signal);
// False in a forked child.
bool runs_cells();

// Whether that thread is in the user's code, and not the kernel's own.
void set_in_cell(bool in_cell);
void set_kernel_threads(std::span<const pid_t> threads);
// Whether to refuse this thread `size` bytes could break the kernel itself.
bool is_spared(Bytes size);

// Prints why memory was refused. In a kernel it is kept instead, to go with the cell's error.
void report_refusal(std::string_view explanation);
std::string take_cell_failure();

// For the signal's handler, which may run long after it was sent. If true, the reason is kept.
bool cell_must_fail();

// For the watchdog, while the program grows past its limit. It interrupts the cell, past
// `signal_at` lets small blocks be refused too, and past `end_at` ends the kernel.
void stop_growing_cell(const State&, Bytes signal_at, Bytes end_at);

}  // namespace oversub::host
