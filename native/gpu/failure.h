#pragma once

#include <cuda.h>

#include <string>

// What has gone wrong with the process's GPU calls. Thread-safe.
namespace oversub::failure {

// An allocation was refused. The second gives the latest reason, once, with who holds the memory.
void refuse(const std::string& reason);
std::string take_refusal();

// A call was cancelled. The program may not have checked, so all later results must fail too.
void poison(const std::string& reason, CUresult status);
CUresult poisoned();
// For when the last pager has gone with its context.
void clear_poison();
// Whether a fault may have come of memory that a pager left unmapped. True once at most.
bool claim_fault();

// For a forked child.
void forget_refusal();

}  // namespace oversub::failure
