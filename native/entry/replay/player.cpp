#include "entry/replay/player.h"

#include "entry/replay/driver_calls.h"

namespace oversub::replay {
namespace {

// With this much work in a stream, the driver makes a launch wait.
constexpr std::uint64_t kQueueDepth = 1024;

}  // namespace

Player::Player(Pager& pager) : pager_(pager) {
  add_copy_handlers(handlers_);
  call_.guarded = true;
}

void Player::play(char letter, std::span<const std::int64_t> numbers) {
  const auto place = [&](int at) { return address_of(numbers[at], numbers[at + 1]); };
  const auto block = [&] { return Extent{place(0), static_cast<Bytes>(numbers[2])}; };
  switch (letter) {
    case 'a':
      return allocate(numbers[0], numbers[1], numbers[2]);
    case 'f':
      return free(numbers[0], numbers[1]);
    case 'r':
      pager_.block_reused(block());
      return;
    case 'd':
      return pager_.block_freed(block(), std::nullopt);
    case 'l':
      return launch(numbers);
    case 'c':
      return copy(place(0), place(2), numbers[4]);
    case 's':
      return fill(place(0), numbers[2]);
    case 'w':
      return wait(numbers[0]);
    case 'h':
      Ledger::instance().host.set_observed(numbers[0]);
      return pager_.wake();
    default:
      throw std::runtime_error(std::string("unknown step ") + letter);
  }
}

CUdeviceptr Player::address_of(std::int64_t name, Bytes offset) const {
  return name < 0 ? 0 : allocations_.at(name) + offset;
}

void Player::allocate(std::int64_t name, Bytes size, bool counted) try {
  allocations_[name] = pager_.allocate(size);
  if (counted) pager_.count_blocks(allocations_[name]);
} catch (const PagingError& error) {
  throw Refusal{error.what()};
}

void Player::free(std::int64_t name, bool in_order) {
  Fences& fences = pager_.fences();
  std::optional<Fence> after;
  if (in_order) after = fences.issue(fences.timeline(kContext, CU_STREAM_LEGACY), 0, 0);
  pager_.free(address_of(name, 0), after);
  allocations_.erase(name);
}

template <class Issue>
void Player::make_call(Issue issue) {
  WorkQueue& queue = queue_of(nullptr);
  if (pager_.has_left_unmapped()) fibers::sleep_for(machine().costs.paging_call);
  machine().submit();
  call_.enter(kContext, false);
  issue();
  queue.await(excess(queue.added(), kQueueDepth));
  CUresult result = CUDA_SUCCESS;
  call_.leave(result);
  if (call_.refused_bytes > 0) throw Refusal{"", call_.refused_bytes};
  if (result != CUDA_SUCCESS) throw Refusal{"cannot make room for an operation"};
  queued_after_.push_back(queue.added());
}

void Player::launch(std::span<const std::int64_t> numbers) {
  make_call([&] {
    const std::chrono::nanoseconds resident(numbers[0]);
    call_.operands.add_launch({.plain = numbers[1] != 0,
                               .single_pass = numbers[2] != 0,
                               .threads = static_cast<std::uint64_t>(numbers[3])});
    std::vector<Touch> touches;
    for (auto rest = numbers.subspan(4); rest.size() >= 5; rest = rest.subspan(5)) {
      touches.push_back({address_of(rest[0], rest[1]), static_cast<Bytes>(rest[2]),
                         static_cast<Bytes>(rest[3]), static_cast<Bytes>(rest[4])});
      call_.operands.words().push_back(touches.back().address);
    }
    if (!call_.use(nullptr)) return;
    queue_of(nullptr).add(
        [resident, touches = std::move(touches)] { machine().compute(resident, touches); });
  });
}

void Player::copy(CUdeviceptr target, CUdeviceptr source, Bytes size) {
  cuMemcpyAsync_params params{target, source, size, nullptr};
  make_call([&] {
    handlers_.entries()[CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync].enter(call_, &params);
    if (params.ByteCount > 0) cuMemcpyAsync(target, source, size, nullptr);
  });
}

void Player::fill(CUdeviceptr target, Bytes size) {
  cuMemsetD8Async_params params{target, 0, size, nullptr};
  make_call([&] {
    handlers_.entries()[CUPTI_DRIVER_TRACE_CBID_cuMemsetD8Async].enter(call_, &params);
    if (params.N > 0) cuMemsetD8Async(target, 0, size, nullptr);
  });
}

void Player::wait(std::uint64_t work) { queue_of(nullptr).await(queued_after_.at(work)); }

}  // namespace oversub::replay
