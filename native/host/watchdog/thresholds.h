#pragma once

#include <string_view>

#include "host/watchdog/escalation.h"

// The limits in force. A process with a governor gets them from it, and passes them on through the
// budget's file to those that have none.
namespace oversub::host {

// `cause` names what sets the limit, for messages.
void set_host_limits(Bytes limit, const LastResorts&, std::string_view cause);
// Without a folder of its own to judge by, a process does not speak for the others.
void set_spill_limit(Bytes limit, std::string_view cause, bool pass_on);

// These take no lock and allocate nothing.
LastResorts last_resorts();
void follow_limits_unless_governed();
void forget_governor();

}  // namespace oversub::host
