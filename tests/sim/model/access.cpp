#include "model/access.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "model/context.h"
#include "model/counters.h"

namespace sim {
namespace {

constexpr size_t kLargestPiece = 256 << 10;

[[noreturn]] void fault(const char* reason, CUdeviceptr address,
                        CUresult status = CUDA_ERROR_ILLEGAL_ADDRESS) {
  char text[96];
  std::snprintf(text, sizeof text, "%#llx %s", address, reason);
  throw Error{status, text};
}

}  // namespace

// Pinned memory is reached where the CPU sees it, so that sanitizers see both. A single word of it
// may be a flag that the CPU sets or polls.
void Access::Piece::read(void* data) const {
  if (mapping && mapping->kind != Mapping::Kind::kPinned) {
    mapping->physical->read(address - mapping->base, data, size);
  } else if (size == 4 && address % 4 == 0) {
    uint32_t word = std::atomic_ref(*reinterpret_cast<uint32_t*>(address)).load();
    std::memcpy(data, &word, size);
  } else {
    std::memcpy(data, reinterpret_cast<void*>(address), size);
  }
}

void Access::Piece::write(const void* data) const {
  if (mapping && mapping->kind != Mapping::Kind::kPinned) {
    mapping->physical->write(address - mapping->base, data, size);
  } else if (size == 4 && address % 4 == 0) {
    uint32_t word;
    std::memcpy(&word, data, size);
    std::atomic_ref(*reinterpret_cast<uint32_t*>(address)).store(word);
  } else {
    std::memcpy(reinterpret_cast<void*>(address), data, size);
  }
}

Access::Piece Access::resolve(Side side, size_t size, CUmemAccess_flags needed) {
  size = std::min(size, kLargestPiece);
  if (side.pageable) return {nullptr, side.address, size};
  MappingPtr mapping = address_space().find(side.address);
  if (!mapping) fault("is not mapped", side.address);
  const int device = (side.named ? *side.named : context_).device;
  if (mapping->access_from(device) < needed) fault("denies this access", side.address);
  touched_.try_emplace(mapping, mapping->revocations);
  size = std::min<size_t>(size, mapping->end() - side.address);
  if (!mapping->managed) return {mapping.get(), side.address, size};
  if (mapping->managed->device != context_.device) not_modelled("managed memory on a second GPU");
  size_t offset = side.address - mapping->base;
  return {mapping.get(), side.address, std::min(size, kGranularity - offset % kGranularity),
          mapping->managed->touch(offset, needed == CU_MEM_ACCESS_FLAGS_PROT_READWRITE)};
}

Access::Piece Access::resolve_for_kernel(CUdeviceptr address, size_t size,
                                         CUmemAccess_flags needed) {
  Locked locked;
  Piece piece = resolve({address, false}, size, needed);
  const int owner = piece.mapping->physical->location;
  if (piece.mapping->kind == Mapping::Kind::kDevice && owner >= 0 && owner != context_.device &&
      !context_.peers.contains(owner)) {
    fault("is on another device, without peer access", address);
  }
  if (piece.on_host()) counters().bus_bytes += piece.size;
  weighted_bytes_ += piece.size * (piece.on_host() ? 1 : 0.01);
  return piece;
}

void Access::read(CUdeviceptr address, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    Piece piece = resolve_for_kernel(address + done, size - done, CU_MEM_ACCESS_FLAGS_PROT_READ);
    piece.read(static_cast<char*>(data) + done);
    done += piece.size;
  }
}

void Access::write(CUdeviceptr address, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    Piece piece =
        resolve_for_kernel(address + done, size - done, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    piece.write(static_cast<const char*>(data) + done);
    done += piece.size;
  }
}

void Access::copy(Side to, Side from, size_t size) {
  auto buffer = std::make_unique_for_overwrite<char[]>(std::min(size, kLargestPiece));
  while (size) {
    Piece source, target;
    {
      Locked locked;
      source = resolve(from, size, CU_MEM_ACCESS_FLAGS_PROT_READ);
      target = resolve(to, source.size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
      source.size = target.size;
      Counters& all = counters();
      (source.on_host() ? (target.on_host() ? all.copied_on_host : all.copied_to_device)
                        : (target.on_host() ? all.copied_to_host : all.copied_on_device)) +=
          target.size;
    }
    source.read(buffer.get());
    target.write(buffer.get());
    from.address += target.size;
    to.address += target.size;
    size -= target.size;
  }
}

void Access::atomic_add(CUdeviceptr address, uint64_t value) {
  static std::mutex atomics;
  std::lock_guard guard(atomics);
  store(address, load<uint64_t>(address) + value);
}

void Access::spin_until(const std::function<bool()>& ready) {
  while (!ready()) {
    std::this_thread::sleep_for(std::chrono::microseconds(500));
    Locked locked;
    if (!context_.active || context_.fault != CUDA_SUCCESS) return;
  }
}

void Access::require_aligned(CUdeviceptr address, size_t alignment) {
  if (address % alignment) fault("is misaligned", address, CUDA_ERROR_MISALIGNED_ADDRESS);
}

void Access::finish() const {
  for (auto& [mapping, revocations] : touched_) {
    if (mapping->revocations != revocations) fault("was taken away while in use", mapping->base);
  }
}

}  // namespace sim
