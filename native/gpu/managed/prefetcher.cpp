#include "gpu/managed/prefetcher.h"

#include <string_view>

#include "gpu/managed/calls.h"

namespace oversub::managed {
namespace {

constexpr Bytes kSamples = 64;
constexpr Bytes kSampleWidth = 64;

}  // namespace

Courier::Courier(CUdevice device) : device_(device) {
  void* buffer = nullptr;
  OVERSUB_CU(cuMemHostAlloc, &buffer, kSamples * kSampleWidth, 0);
  sample_.reset(buffer);
}

void Courier::carry_out(const Plan& plan) {
  for (Piece* piece : plan.to_host) evict(*piece);
  for (Piece* piece : plan.over_bus) advise(*piece, Advice::kOverBus);
  // A sample would bring these to the GPU, if they are not there.
  for (Piece* piece : plan.strays) prefetch(piece->extent, kHost, moves_.get());
  if (plan.to_device.empty()) return;
  ++batches_;
  for (Piece* piece : plan.to_device) {
    advise(*piece, piece->seems_constant ? Advice::kReadMostly : Advice::kNone);
    prefetch(piece->extent, device_, moves_.get());
    piece->batch = batches_;
  }
  traffic_.to_device += plan.bytes_from_host;
  driver().cuEventRecord(latest_.get(), moves_.get());
}

void Courier::evict(Piece& piece) {
  const auto before = std::exchange(piece.fingerprint, take_fingerprint(piece.extent));
  piece.seems_constant = before && before == piece.fingerprint;
  const bool host_copy_is_good = piece.seems_constant && piece.advice == Advice::kReadMostly;
  advise(piece, Advice::kNone);
  if (prefetch(piece.extent, kHost, moves_.get()) && !host_copy_is_good) {
    traffic_.to_host += piece.extent.size;
  }
}

void Courier::advise(Piece& piece, Advice advice) {
  const Advice before = std::exchange(piece.advice, advice);
  if (before == advice) return;
  const auto tell = [&](CUmem_advise what, CUdevice about) {
    managed::advise(piece.extent, what, about);
  };
  if (before == Advice::kReadMostly) {
    // A prefetch would leave both copies. This drops the one that is not in the preferred place.
    tell(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, piece.place == Tier::kDevice ? device_ : kHost);
    tell(CU_MEM_ADVISE_UNSET_READ_MOSTLY, device_);
  }
  if (before == Advice::kOverBus) tell(CU_MEM_ADVISE_UNSET_ACCESSED_BY, device_);
  if (before != Advice::kNone) tell(CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, device_);

  if (advice == Advice::kReadMostly) tell(CU_MEM_ADVISE_SET_READ_MOSTLY, device_);
  if (advice == Advice::kOnDevice) tell(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, device_);
  if (advice == Advice::kOverBus) {
    tell(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, kHost);
    tell(CU_MEM_ADVISE_SET_ACCESSED_BY, device_);
  }
}

// A sample will do where the pager needs a digest of every byte: the driver catches a write to
// memory that is advised as read-mostly, so a wrong guess costs only faults.
std::optional<std::size_t> Courier::take_fingerprint(Extent extent) {
  const Bytes pitch = round_down(extent.size / kSamples, kSampleWidth);
  const CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .srcDevice = extent.address,
                           .srcPitch = pitch,
                           .dstMemoryType = CU_MEMORYTYPE_HOST,
                           .dstHost = sample_.get(),
                           .dstPitch = kSampleWidth,
                           .WidthInBytes = kSampleWidth,
                           .Height = kSamples};
  if (pitch == 0 || driver().cuMemcpy2DAsync(&copy, sampling_.get()) != CUDA_SUCCESS ||
      driver().cuStreamSynchronize(sampling_.get()) != CUDA_SUCCESS) {
    return std::nullopt;
  }
  const std::string_view bytes(static_cast<char*>(sample_.get()), kSamples * kSampleWidth);
  return std::hash<std::string_view>{}(bytes);
}

void Courier::recall(const Piece& piece) { prefetch(piece.extent, device_, moves_.get()); }

void Courier::finish() { driver().cuStreamSynchronize(moves_.get()); }

CUevent Courier::arrival_of(std::uint64_t batch) {
  if (batch > arrived_ && driver().cuEventQuery(latest_.get()) != CUDA_ERROR_NOT_READY) {
    arrived_ = batches_;
  }
  return batch > arrived_ ? latest_.get() : nullptr;
}

}  // namespace oversub::managed
