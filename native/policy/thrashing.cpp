#include "policy/thrashing.h"

#include <atomic>

namespace oversub {
namespace {

constinit std::atomic<bool> g_has_warned{false};

}  // namespace

bool claim_thrash_warning() { return !g_has_warned.exchange(true); }

bool has_warned_of_thrashing() { return g_has_warned; }

}  // namespace oversub
