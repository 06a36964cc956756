#pragma once

#include <chrono>

namespace oversub {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Instant = Clock::time_point;
using namespace std::chrono_literals;

inline Duration since(Instant then) { return Clock::now() - then; }
inline double seconds(Duration span) { return std::chrono::duration<double>(span).count(); }

}  // namespace oversub
