#pragma once

#include "intercept/operands/copy_extents.h"
#include "intercept/operands/graph_words.h"
#include "intercept/operands/kernels.h"

namespace oversub {

// A launch, copy or memset, whichever of the driver's calls asks for it. Paging, managed memory and
// the recorder all read this, and so agree on what the call does.
class Work {
 public:
  enum class Kind { kNone, kKernel, kGraph, kCopy, kMemset };
  // Where the call says that one end of a copy is.
  enum class Side { kUnstated, kHost, kDevice };

  void reset(CUstream default_stream) {
    kind = Kind::kNone;
    stream = default_stream;
    is_scanned_ = false;
  }
  // Stays kNone if the call lacks what the driver needs. Reads no kernel's arguments.
  template <class Params>
  void decode(const Params& params);

  // Of a kernel or a graph. Its arguments are scanned once, when one of these is first called.
  const KernelTraits& traits() { return scan(), traits_; }
  std::span<const std::uint64_t> words() { return scan(), words_; }

  Kind kind = Kind::kNone;
  CUstream stream = nullptr;  // With the default stream spelled out.
  bool is_async = false;      // Otherwise the call takes no stream, and waits.
  KernelLaunch kernel{};
  CUgraphExec graph = nullptr;
  CopyExtents extents{};    // A memset has no source.
  bool is_strided = false;  // It may touch little of its extents.
  Side target_side = Side::kUnstated;
  Side source_side = Side::kUnstated;

 private:
  void scan() {
    if (std::exchange(is_scanned_, true)) return;
    words_.clear();
    traits_ = kind == Kind::kKernel ? scan_arguments(kernel, words_) : KernelTraits{.id = graph};
    if (kind == Kind::kGraph) words_ = addresses_in(graph);
  }

  void take_stream(const auto& params) {
    is_async = requires { params.hStream; };
    if constexpr (requires { params.hStream; }) {
      if (params.hStream) stream = params.hStream;
    }
  }
  void take_kernel(const auto& params, const auto& shape) {
    kind = Kind::kKernel;
    take_stream(shape);
    kernel = {params.f, std::uint64_t{shape.gridDimX} * shape.gridDimY * shape.gridDimZ,
              std::uint64_t{shape.blockDimX} * shape.blockDimY * shape.blockDimZ,
              shape.sharedMemBytes, params.kernelParams};
    if constexpr (requires { params.extra; }) kernel.extra = params.extra;
  }
  void take_copy(CopyExtents bytes, Side target, Side source) {
    kind = Kind::kCopy;
    extents = bytes, target_side = target, source_side = source;
  }
  void take_line(auto target, auto source, Bytes size, Side to, Side from) {
    take_copy({{(CUdeviceptr)target, size}, {(CUdeviceptr)source, size}}, to, from);
  }
  static Side side_of(CUmemorytype type) {
    if (type == CU_MEMORYTYPE_UNIFIED) return Side::kUnstated;
    return type == CU_MEMORYTYPE_HOST ? Side::kHost : Side::kDevice;
  }

  bool is_scanned_ = false;
  KernelTraits traits_;
  std::vector<std::uint64_t> words_;
};

// The value that a memset writes, in its own width.
auto value_of(const auto& memset) {
  if constexpr (requires { memset.uc; }) return memset.uc;
  if constexpr (requires { memset.us; }) return memset.us;
  if constexpr (requires { memset.ui; }) return memset.ui;
}

// The calls are told apart by the names of their parameters.
template <class Params>
void Work::decode(const Params& p) {
  take_stream(p);
  is_strided = requires { p.pCopy; } || requires { p.Width; };
  if constexpr (requires { p.config; }) {
    if (p.config) take_kernel(p, *p.config);
  } else if constexpr (requires { p.f; }) {
    take_kernel(p, p);
  } else if constexpr (requires { p.hGraph; }) {
    kind = Kind::kGraph;
    graph = p.hGraph;
  } else if constexpr (requires { p.pCopy; }) {
    if (!p.pCopy) return;
    take_copy(extents_of(*p.pCopy), side_of(p.pCopy->dstMemoryType),
              side_of(p.pCopy->srcMemoryType));
  } else if constexpr (requires { p.srcHost; }) {
    take_line(p.dstDevice, p.srcHost, p.ByteCount, Side::kDevice, Side::kHost);
  } else if constexpr (requires { p.dstHost; }) {
    take_line(p.dstHost, p.srcDevice, p.ByteCount, Side::kHost, Side::kDevice);
  } else if constexpr (requires { p.srcDevice; }) {
    take_line(p.dstDevice, p.srcDevice, p.ByteCount, Side::kDevice, Side::kDevice);
  } else if constexpr (requires { p.ByteCount; }) {
    take_line(p.dst, p.src, p.ByteCount, Side::kUnstated, Side::kUnstated);
  } else if constexpr (requires { p.size; }) {
    take_line(p.dst, p.src, p.size, Side::kUnstated, Side::kUnstated);
  } else {
    Bytes size = sizeof value_of(p);
    if constexpr (requires { p.N; }) {
      size *= p.N;
    } else {
      size = span_of_rows(size * p.Width, p.Height, p.dstPitch);
    }
    take_copy({{p.dstDevice, size}, {}}, Side::kDevice, Side::kUnstated);
    kind = Kind::kMemset;
  }
}

}  // namespace oversub
