#pragma once

#include <sys/types.h>

#include <string_view>

#include "base/clock.h"

// The last resort: how oversub ends a program. None of this allocates or takes a lock.
namespace oversub::host {

// EX_IOERR and EX_TEMPFAIL of sysexits.h.
inline constexpr int kExitDataLost = 74;
inline constexpr int kExitOutOfMemory = 75;

// Explains, and sends SIGTERM if the program handles it, or else SIGINT, which Python turns into an
// exception. A program that handles neither ends at once.
void ask_program_to_end(std::string_view problem);
bool was_asked_to_end();
bool grace_period_is_over();

// Many libraries abort, or follow a null pointer, when malloc fails.
void note_refusal();
bool was_just_refused();

// Tells the ancestors of a process that it ends within `time` for lack of memory.
void tell_ancestors_of(pid_t process, Duration time);
// Such a descendant, if this process could be failing because of it. Otherwise 0.
pid_t just_ended_descendant();

// To be called as the program exits: sets our status if we asked it to.
void exit_if_asked_to_end();
// The same without flushing streams, for a signal handler.
void end_if_asked_to();

// Once a trace has the cause already. To record it allocates, which a signal handler must not.
[[noreturn]] void exit_out_of_memory(std::string_view last_line);

[[noreturn]] void end_program(std::string_view explanation, int status);

// For when bytes of a host array are gone. To run on would be to compute with wrong ones.
[[noreturn]] void end_with_data_lost(const char* cause);

}  // namespace oversub::host
