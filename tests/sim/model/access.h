// How one piece of stream work reaches memory. A bad address throws, which faults the context.
#pragma once

#include <functional>
#include <map>

#include "model/memory.h"

namespace sim {

// Used without the driver's lock; `finish` and the destructor need it.
class Access {
 public:
  // One side of a copy. Only copies may reach pageable memory.
  struct Side {
    CUdeviceptr address;
    bool pageable;
    const Context* named = nullptr;  // By a peer copy, which reaches this side as that one would.
  };

  explicit Access(Context& context) : context_(context) {}

  void read(CUdeviceptr address, void* data, size_t size);
  void write(CUdeviceptr address, const void* data, size_t size);
  void copy(Side to, Side from, size_t size);
  void atomic_add(CUdeviceptr address, uint64_t value);
  // Polls until `ready`, or until the context has faulted or is being destroyed.
  void spin_until(const std::function<bool()>& ready);

  template <class T>
  T load(CUdeviceptr address) {
    require_aligned(address, alignof(T));
    T value;
    read(address, &value, sizeof value);
    return value;
  }

  template <class T>
  void store(CUdeviceptr address, T value) {
    require_aligned(address, alignof(T));
    write(address, &value, sizeof value);
  }

  static void require_aligned(CUdeviceptr address, size_t alignment);

  // Throws if anything touched was unmapped or closed since: the work was still running.
  void finish() const;
  // What kernels have read and written, with the GPU's own memory counting for a hundredth.
  double weighted_bytes() const { return weighted_bytes_; }

 private:
  // The part of a range that lies in one mapping, or in pageable memory if that is null.
  struct Piece {
    const Mapping* mapping;
    CUdeviceptr address;
    size_t size;
    bool managed_on_host = false;

    bool on_host() const { return !mapping || managed_on_host || mapping->physical->on_host(); }
    void read(void* data) const;
    void write(const void* data) const;
  };

  Piece resolve(Side side, size_t size, CUmemAccess_flags needed);
  Piece resolve_for_kernel(CUdeviceptr address, size_t size, CUmemAccess_flags needed);

  Context& context_;
  double weighted_bytes_ = 0;
  std::map<MappingPtr, uint64_t> touched_;  // With their revocations at first touch.
};

}  // namespace sim
