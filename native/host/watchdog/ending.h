#pragma once

#include <string_view>

// The last rung: how oversub ends a program. None of this allocates or takes a lock.
namespace oversub::host {

// EX_IOERR and EX_TEMPFAIL of sysexits.h.
inline constexpr int kExitDataLost = 74;
inline constexpr int kExitOutOfMemory = 75;

// SIGTERM if the program handles it, or else SIGINT, which Python turns into an exception; 0 if it
// handles neither.
int signal_to_end_with();

void ask_program_to_end(int signal);
bool was_asked_to_end();

// To be called as the program exits: sets our status if we asked it to.
void exit_if_asked_to_end();

[[noreturn]] void end_program(std::string_view explanation, int status);

// For when bytes of a host array are gone. To run on would be to compute with wrong ones.
[[noreturn]] void end_with_data_lost(const char* cause);

}  // namespace oversub::host
