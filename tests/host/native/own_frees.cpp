// Frees blocks under oversub's locks, while another thread holds the lock on the arrays.
#include <cstdlib>
#include <future>
#include <string>

#include "host/arrays/arrays.h"
#include "observe/attribution/guarded.h"
#include "observe/trace/trace.h"

using namespace oversub;

namespace {

bool ends_while_arrays_are_locked(void (*work)()) {
  std::promise<void> locked;
  auto done = std::async(std::launch::async, [&] {
    locked.get_future().wait();
    work();
  });
  const host::Arrays::Lock lock;
  locked.set_value();
  return done.wait_for(std::chrono::seconds(10)) == std::future_status::ready;
}

}  // namespace

extern "C" bool free_under_a_table_lock() {
  struct Table {};
  return ends_while_arrays_are_locked([] {
    const insight::Guarded<Table> table;
    std::free(std::aligned_alloc(4096, 64));
  });
}

extern "C" bool free_under_the_trace_lock() {
  // The journal makes a copy of a key that it has, and frees it.
  static const std::string key(200 << 10, 'k');
  trace::describe(key, "");
  return ends_while_arrays_are_locked([] { trace::describe(key, ""); });
}
