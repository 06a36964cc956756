// Contexts, and what the driver remembers about each thread.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <set>

#include "model/abi.h"

namespace sim {

struct Stream;

// Never deallocated, so a stale handle can be told from a wild one.
struct Context {
  int device = 0;
  bool primary = false;
  bool active = false;
  int references = 0;
  std::atomic<uint32_t> uid = 0;  // New each time the context becomes active.
  CUresult fault = CUDA_SUCCESS;  // Sticky.
  // Only what is beyond these first sizes takes memory.
  std::map<CUlimit, size_t> limits{{CU_LIMIT_STACK_SIZE, 1 << 10},
                                   {CU_LIMIT_PRINTF_FIFO_SIZE, 1 << 20},
                                   {CU_LIMIT_MALLOC_HEAP_SIZE, 8 << 20}};
  std::set<int> peers;  // The devices whose plain allocations its kernels can reach.
  std::shared_ptr<Stream> legacy_stream;
  std::map<uint64_t, std::shared_ptr<Stream>> thread_streams;
  std::set<std::shared_ptr<Stream>> busy_streams;  // Destroyed ones too, until they drain.
};

// Has no destructor, because exit handlers still call the driver.
struct ThreadState {
  std::array<Context*, 32> stack;
  size_t depth;
  uint64_t id;
  CUstreamCaptureMode capture_mode;
  bool null_is_per_thread;  // In a call of a _ptsz or _ptds form.
  bool in_stream_work;
};

inline thread_local ThreadState thread_state;
inline bool initialized;
// Every call fails there, and none may take the lock: a thread that is gone may hold it.
inline bool in_forked_child;

uint64_t this_thread_id();
void require_device(CUdevice device);

Context* top_context();
// The thread's context, if it is alive and has not faulted.
Context& current_context();
Context& context_of(CUcontext handle);
void require_healthy(const Context& context);

Context& new_context(CUdevice device);
Context& primary_context(CUdevice device);
// A stack is for each thread that the GPU can run at once.
void raise_limit(Context& context, CUlimit limit, size_t value);
void activate(Context& context);
// Waits for its work, then frees what it owns. VMM memory belongs to no context, and stays.
void deactivate(Context& context);

}  // namespace sim
