#include "model/stream.h"

#include <thread>
#include <utility>

#include "model/counters.h"
#include "model/options.h"

namespace sim {
namespace {

uint64_t last_stream_id;
constexpr std::chrono::milliseconds kThreadIdleLimit(100);

}  // namespace

Stream::Stream(Context& context, unsigned stream_flags)
    : id(++last_stream_id), flags(stream_flags) {
  owner = &context;
  std::seed_seq seeds{options().seed, id};
  random_.seed(seeds);
}

// Mostly short, with a long tail, so that streams overtake each other.
std::chrono::microseconds Stream::random_delay() {
  uint64_t longest = options().latency_us * (random_() % 16 ? 1 : 8);
  return std::chrono::microseconds(random_() % (longest + 1));
}

std::vector<WorkPtr> Stream::outstanding() const {
  std::vector<WorkPtr> works;
  for (auto& other : owner->busy_streams) {
    if (other.get() == this || (is_legacy() && other->is_blocking())) {
      works.push_back(other->queue_.back());
    }
  }
  return works;
}

WorkPtr Stream::enqueue(std::string name, Job job, WorkPtr after) {
  require_healthy(*owner);
  auto work = std::make_shared<Work>();
  work->name = std::move(name);
  work->job = std::move(job);
  work->not_before = std::chrono::steady_clock::now() + random_delay();
  if (is_legacy()) {
    work->after = outstanding();
  } else if (is_blocking() && !owner->legacy_stream->queue_.empty()) {
    work->after = {owner->legacy_stream->queue_.back()};
  }
  if (after) work->after.push_back(std::move(after));

  queue_.push_back(work);
  owner->busy_streams.insert(shared_from_this());
  arrived_.notify();
  if (!std::exchange(has_thread_, true)) {
    std::thread([self = shared_from_this()]() mutable {
      thread_state.in_stream_work = true;
      Locked locked;
      self->serve();
      self.reset();
    }).detach();
  }
  return work;
}

void Stream::serve() {
  while (arrived_.wait_for(kThreadIdleLimit, [&] { return !queue_.empty(); })) {
    WorkPtr work = queue_.front();
    for (WorkPtr& earlier : std::exchange(work->after, {})) wait_for(earlier);
    run(*work);
    work->job = nullptr;
    work->done = true;
    work->done_at = std::chrono::steady_clock::now();
    work->finished.notify();
    queue_.pop_front();
    if (queue_.empty()) owner->busy_streams.erase(shared_from_this());
  }
  has_thread_ = false;
}

void Stream::run(Work& work) {
  if (owner->fault != CUDA_SUCCESS) return;
  Access access(*owner);
  try {
    {
      Unlocked unlocked;
      std::this_thread::sleep_until(work.not_before);
      if (work.job) work.job(access);
    }
    access.finish();
    work.weighted_bytes = weighted_bytes_ += access.weighted_bytes();
  } catch (const Error& error) {
    std::fprintf(stderr, "simulated driver: fault in %s: %s\n", work.name.c_str(),
                 error.detail.c_str());
    ++counters().faults;
    owner->fault = error.status;
  }
}

std::shared_ptr<Stream> stream_of(CUstream handle) {
  if (!handle) handle = thread_state.null_is_per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  Context& context = current_context();
  if (handle == CU_STREAM_LEGACY) return context.legacy_stream;
  if (handle != CU_STREAM_PER_THREAD) return object<Stream>(handle);
  auto& stream = context.thread_streams[this_thread_id()];
  if (!stream) stream = std::make_shared<Stream>(context, CU_STREAM_DEFAULT);
  return stream;
}

void wait_for(WorkPtr work) {
  work->finished.wait([&] { return work->done; });
}

void synchronize(const Stream& stream) {
  for (WorkPtr& work : stream.outstanding()) wait_for(work);
  require_healthy(*stream.owner);
}

void drain(const Context& context) {
  std::vector<WorkPtr> works;
  for (auto& stream : context.busy_streams) {
    for (WorkPtr& work : stream->outstanding()) works.push_back(work);
  }
  for (WorkPtr& work : works) wait_for(work);
}

}  // namespace sim
