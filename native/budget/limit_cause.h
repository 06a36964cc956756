#pragma once

// What sets the limits in force, for messages. Allocates nothing.
namespace oversub {

// What sets the host limit that is in force: "--host-budget", a cgroup, the machine.
const char* host_limit_name();
// What raises it: "Raise --host-budget", or else.
const char* host_cure();
// Whether it is --spill-budget that limits the spill files, and not the disk.
bool is_at_spill_budget();

}  // namespace oversub
