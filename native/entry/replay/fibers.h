#pragma once

#include <functional>

#include "base/clock.h"

// Threads that take turns on one real thread, in simulated time. Code takes no time: the clock
// moves only when all of them wait, so a replay gives the same result on any machine.
namespace oversub::replay::fibers {

struct Fiber;

Instant now();
Fiber* current();
Fiber* spawn(std::function<void()> body);
void join(Fiber* fiber);

void sleep_until(Instant then);
inline void sleep_for(Duration span) { sleep_until(now() + span); }

// Sleeps until someone wakes `key`. False if the deadline came first.
bool wait(const void* key, Instant deadline = Instant::max());
void wake_one(const void* key, Duration delay = {});
void wake_all(const void* key, Duration delay = {});

}  // namespace oversub::replay::fibers
