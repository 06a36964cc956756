// Streams and events. Each busy stream has a thread, which starts each piece of work after a seeded
// delay; nothing orders two streams but what CUDA promises.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <random>
#include <vector>

#include "model/access.h"
#include "model/context.h"
#include "model/handles.h"

namespace sim {

struct Capture;
struct Node;

using Job = std::function<void(Access&)>;

struct Work {
  std::string name;
  Job job;  // Empty for a marker.
  std::vector<std::shared_ptr<Work>> after;
  std::chrono::steady_clock::time_point not_before;
  bool done = false;
  std::chrono::steady_clock::time_point done_at;
  double weighted_bytes = 0;  // Of its stream's work up to here.
  Signal finished;
};

using WorkPtr = std::shared_ptr<Work>;

struct Stream : Object, std::enable_shared_from_this<Stream> {
  Stream(Context& context, unsigned stream_flags);

  bool is_legacy() const { return owner->legacy_stream.get() == this; }
  bool is_blocking() const { return !(flags & CU_STREAM_NON_BLOCKING); }

  WorkPtr enqueue(std::string name, Job job, WorkPtr after = nullptr);
  // What a query or a synchronisation has to wait for.
  std::vector<WorkPtr> outstanding() const;

  const uint64_t id;
  const unsigned flags;
  std::shared_ptr<Capture> capture;
  std::vector<Node*> frontier;  // The nodes on which the next captured one depends.

 private:
  void serve();
  void run(Work& work);
  std::chrono::microseconds random_delay();

  std::deque<WorkPtr> queue_;
  Signal arrived_;
  double weighted_bytes_ = 0;
  bool has_thread_ = false;
  std::minstd_rand random_;
};

struct Event : Object {
  unsigned flags = 0;
  WorkPtr marker;                    // Null until it is recorded.
  std::shared_ptr<Capture> capture;  // Set if it was last recorded in a capturing stream.
  std::vector<Node*> frontier;
};

// Resolves the null, legacy and per-thread handles too.
std::shared_ptr<Stream> stream_of(CUstream handle);

// These release the driver's lock while they wait.
void wait_for(WorkPtr work);
void synchronize(const Stream& stream);
void drain(const Context& context);

}  // namespace sim
