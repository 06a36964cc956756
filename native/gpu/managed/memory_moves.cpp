// Moving managed memory, for the program's calls and for its hints.
#include <thread>

#include "gpu/managed/calls.h"
#include "gpu/managed/memory.h"

namespace oversub {
namespace {

// Evicting what is still in use costs only faults, so the wait for its kernels can be given up.
constexpr Duration kLongestWait = 2s;

Event mark(CUstream stream) {
  CUevent made = nullptr;
  if (driver().cuEventCreate(&made, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) return nullptr;
  driver().cuEventRecord(made, stream);
  return Event(made);
}

}  // namespace

void ManagedMemory::carry_out(const managed::Plan& plan) {
  courier_->carry_out(plan);
  device_peak_ = std::max(device_peak_, steering_.on_device());
}

void ManagedMemory::await(Lock& lock, CUevent event) {
  const Duration patience = std::min(kLongestWait, options_.stall_timeout);
  lock.unlock();
  const Instant start = Clock::now();
  while (event && driver().cuEventQuery(event) == CUDA_ERROR_NOT_READY && since(start) < patience) {
    std::this_thread::sleep_for(std::clamp<Duration>(since(start) / 16, 10us, 1ms));
  }
  lock.lock();
  stalled_ += since(start);
}

std::vector<Operand> ManagedMemory::find_operands(std::span<const std::uint64_t> words) {
  std::vector<Operand> operands;
  const Lock lock(mutex_);
  for (const std::uint64_t word : words) {
    if (const auto whole = steering_.allocation_at(word)) operands.push_back({*whole});
  }
  std::ranges::sort(operands, {}, &Operand::extent);
  operands.erase(std::ranges::unique(operands, {}, &Operand::extent).begin(), operands.end());
  return operands;
}

std::optional<ManagedMemory::Sequel> ManagedMemory::prepare(std::span<const Operand> operands,
                                                            CUstream stream) {
  Lock lock(mutex_);
  if (!follows_calls()) return std::nullopt;
  const managed::Steering::Wants wants = steering_.observe(operands);
  const auto latest_batch = [&] {
    std::uint64_t latest = 0;
    for (const Operand& operand : operands) {
      for (const auto& piece : steering_.pieces_of(operand.extent)) {
        latest = std::max(latest, piece.batch);
      }
    }
    return latest;
  };
  const bool looks_ahead = options_.prefetch && steering_.should_look_ahead();
  if (wants.absent == 0 && wants.sparse.empty() && !looks_ahead &&
      courier_->has_arrived(latest_batch())) {
    return std::nullopt;
  }

  // The program's stream can block a call when it is full, so it is not used under the lock.
  const OwnCalls own;
  const bool evicts = steering_.must_evict(wants);
  Event earlier_work;
  if (evicts || looks_ahead) {
    lock.unlock();
    earlier_work = mark(stream);
    lock.lock();
  }
  if (evicts) await(lock, earlier_work.get());
  carry_out(steering_.serve(wants));
  const CUevent arrival = courier_->arrival_of(latest_batch());
  lock.unlock();
  if (arrival) managed::wait_in_stream(stream, arrival);
  if (!looks_ahead) return std::nullopt;
  return Sequel{wants.call, std::move(earlier_work)};
}

void ManagedMemory::look_ahead(const Sequel& sequel) {
  Lock lock(mutex_);
  await(lock, sequel.earlier_work.get());
  carry_out(steering_.look_ahead(sequel.call));
}

void ManagedMemory::prefetch(Extent extent) {
  const InContext scope(context_);
  const Lock lock(mutex_);
  if (!courier_ || !options_.moves || !steering_.allocation_at(extent.address)) return;
  const managed::Steering::Wants wants = steering_.ask(extent);
  // The CPU may have taken what we believe to be on the GPU.
  for (auto& piece : steering_.pieces_of(extent)) {
    if (piece.place == Tier::kDevice) courier_->recall(piece);
  }
  managed::Plan plan = steering_.serve(wants);
  plan.over_bus.clear();  // That is for a kernel to decide, if the hook sees one.
  carry_out(plan);
}

void ManagedMemory::keep(Extent extent) {
  prefetch(extent);
  const InContext scope(context_);
  const Lock lock(mutex_);
  if (!courier_ || !options_.moves) return;
  steering_.keep(extent);
  for (auto& piece : steering_.pieces_of(extent)) {
    if (piece.keeps > 0) courier_->advise(piece, managed::Advice::kOnDevice);
  }
}

void ManagedMemory::unkeep(Extent extent) {
  const InContext scope(context_);
  const Lock lock(mutex_);
  steering_.unkeep(extent);
  for (auto& piece : steering_.pieces_of(extent)) {
    if (piece.keeps == 0 && piece.advice == managed::Advice::kOnDevice) {
      courier_->advise(piece, managed::Advice::kNone);
    }
  }
}

void ManagedMemory::evict(Extent extent) {
  const InContext scope(context_);
  Lock lock(mutex_);
  if (!courier_ || !options_.moves || !steering_.allocation_at(extent.address)) return;
  lock.unlock();
  driver().cuCtxSynchronize();  // Any kernel may hold a pointer to it.
  lock.lock();
  carry_out(steering_.expel(extent));
  courier_->finish();
}

}  // namespace oversub
