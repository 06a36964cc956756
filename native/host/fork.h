#pragma once

// What a fork means for the host side: arrays become copy-on-write, and the child starts afresh.
namespace oversub::host {

// Has glibc's fork call what follows. Call it once.
void handle_forks();

void before_fork();
void after_fork_in_parent();
// For a child that glibc has not prepared, and that may start no thread.
void after_bare_fork_in_child();

// False in a child of vfork, which runs in its parent's memory.
bool is_attached_process();

}  // namespace oversub::host
