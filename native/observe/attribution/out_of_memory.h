#pragma once

#include <string>

#include "base/bytes.h"
#include "intercept/hook.h"

namespace oversub::attribution {

enum class Scarce { kGpu, kPinned };

// An allocation has failed, in the driver or in oversub. Leaves the reason for the framework's
// error, or prints it if the caller is no framework.
void explain_failure(const hook::ObservedCall& call, Bytes size, Scarce scarce);

// One has succeeded, so the reason for this thread's last failure must not explain a later error.
void forget_failure();

// "other processes hold 3.00 GiB (process 12 has 2.00 GiB)", or "" if that is little or unknown.
std::string describe_other_processes(CUdevice device);

// For an error that is being raised.
void trace_out_of_memory(const std::string& explanation);
// The same for malloc and the watchdog: it does not unwind the native stack.
void ran_out_of_memory(std::string_view explanation) noexcept;

}  // namespace oversub::attribution
