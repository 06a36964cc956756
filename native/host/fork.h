#pragma once

#include "base/function_ref.h"

// What a fork means for the host side: arrays become copy-on-write, and the child starts afresh.
namespace oversub::host {

// For glibc's fork. Call it once.
void handle_forks();

// For a fork that runs no handlers, and so leaves the GIL as it is. `enclose` must call its
// argument.
using Encloser = void (*)(FunctionRef<void()>);
void enclose_bare_forks(Encloser enclose);
// Returns what `make_child` does, in both processes.
long bare_fork(FunctionRef<long()> make_child);
// For a child that does not return from there. It starts no thread, since glibc has not prepared
// it.
void after_bare_fork_in_child();

// False in a child of vfork, which runs in its parent's memory.
bool is_attached_process();

}  // namespace oversub::host
