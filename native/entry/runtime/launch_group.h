#pragma once

#include <string>

#include "base/bytes.h"

// The processes of one launch speak with one voice: a notice is said by the first that has it, and
// the summary at exit by the process that started the others.
namespace oversub::launch_group {

inline constexpr const char* kVariable = "_OVERSUB_LAUNCH_GROUP";

// Joins the group that kVariable names, if its head still runs. A fork is a member already.
bool join();
// Joins, or else heads a new one. Returns the value of kVariable for children; "" on failure.
std::string join_or_found();

bool is_head();
bool head_is_alive();

// The most that any one process has reported, but the traffic is that of all.
struct Tally {
  int gpu_users = 0;
  bool spilled = false;
  Bytes device_peak = 0;
  Bytes device_limit = 0;
  double stalled_seconds = 0;
  Bytes arrays_read = 0;
  Bytes arrays_written = 0;
};

// Adds this process's figures to the tally. It may be called again, with later figures.
void report();
// Only those of host arrays, which takes no lock. Workers often end without a report.
void report_host_arrays();
Tally tally();

}  // namespace oversub::launch_group
