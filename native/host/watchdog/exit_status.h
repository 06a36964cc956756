#pragma once

// Gives a program that fails because oversub ran out of memory the documented status, whichever way
// it takes out: exit, _exit, a signal to itself, or a crash.
namespace oversub::host {

// Unless it `may_wrap` the C library's functions, it sees only exit.
void watch_exits(bool may_wrap);

// Until there is a reason, the program's crashes are left alone. Allocates nothing.
void catch_crashes();

}  // namespace oversub::host
