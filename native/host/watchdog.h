#pragma once

#include <string>
#include <string_view>

#include "host/ladder.h"
#include "host/message.h"

// The native thread that measures the process and carries out the ladder's orders. It runs while C
// code holds the GIL, takes no lock and allocates nothing.
namespace oversub::host {

// False if the thread cannot be started.
bool start_watchdog();
// No more refusals, endings or calls to the pager. Host arrays are kept in their window to the
// last, because Python walks its objects as it exits.
void stop_watchdog();

// `cause` names what sets the limit, for messages.
void set_host_limits(Bytes limit, const LastResorts&, std::string_view cause);

// "the program holds 5.90 GiB of the 6.00 GiB that --host-budget allows"
Message describe_use(const State&);

// A forked child has no threads of ours until it needs them.
void watch_this_fork();

}  // namespace oversub::host
