// Copies and memsets. Their ranges are known, so a large one is issued in pieces, and only a piece
// needs to be in memory at a time.
#include "intercept/call.h"
#include "intercept/calls/peers.h"
#include "intercept/operands/copy_extents.h"
#include "intercept/operands/loaded_code.h"
#include "intercept/operands/pointer_tables.h"

namespace oversub {
namespace {

struct CopyOptions {
  // The call, or what is issued in its place, names the context of each end, and needs no access.
  bool names_contexts = false;
  bool must_be_reissued = false;
  bool names_host = false;  // The call says that one end is there.
};

void name(Call& call, CopyExtents extents, bool names_host = false) {
  if (!names_host && extents.target.size > 0 && extents.source.size > 0) {
    call.operands.add_copy(extents);
  }
  call.operands.add_range(extents.target);
  call.operands.add_range(extents.source);
}

// Runs a call that is made of `units` equal steps. `extents(first, count)` gives the bytes of some
// steps, and `issue(first, count, stream)` runs them. False if the program's own call must then be
// cancelled: it has failed, or has been carried out here.
template <class Extents, class Issue>
bool run_in_pieces(Call& call, CopyOptions options, Bytes units, Extents extents, Issue issue) {
  Pager& pager = *call.pager;
  const CUstream stream = call.work.stream;
  name(call, extents(0, units), options.names_host);
  if (call.spans_gpus() && !options.names_contexts) let_reach_operands(call, stream);
  const Bytes piece = std::clamp(pager.device_limit() / 16, kGranule, 256 * kMiB);
  Bytes longest = 0;
  for (const Operand& operand : call.operands.list()) {
    if (operand.extent.size <= 2 * piece) continue;
    Pager* owner = pagers().at(operand.extent.address);
    if (owner && !owner->is_on_device(operand.extent)) {
      longest = std::max(longest, operand.extent.size);
    }
  }
  // The driver refuses a range that runs out of its allocation, and does so before it writes.
  const bool valid = std::ranges::all_of(call.operands.list(), [&](const Operand& operand) {
    const auto whole = pagers().extent_of(operand.extent.address);
    return whole && operand.extent.size <= excess(whole->end(), operand.extent.address);
  });
  if ((longest == 0 && !options.must_be_reissued) || !valid || call.is_capturing(stream)) {
    return call.use(stream);
  }

  const Bytes step =
      longest == 0 ? units : std::max<Bytes>(piece / std::max<Bytes>(longest / units, 1), 1);
  CUresult status = CUDA_SUCCESS;
  for (Bytes first = 0; first < units && status == CUDA_SUCCESS; first += step) {
    const Bytes count = std::min(step, units - first);
    call.operands.begin(pager);
    name(call, extents(first, count), options.names_host);
    if (!call.use(stream)) return false;
    if (const Bytes next = first + count; next < units) {
      const CopyExtents ahead = extents(next, std::min(2 * step, units - next));
      for (const Extent& side : {ahead.target, ahead.source}) {
        if (Pager* owner = pagers().at(side.address)) owner->prefetch(side);
      }
    }
    status = issue(first, count, stream);
    call.finish_use(status);
  }
  if (status == CUDA_SUCCESS && !call.work.is_async) status = driver().cuStreamSynchronize(stream);
  call.answer(status);
  return false;
}

// A copy between GPUs that has no stream comes after the earlier work of both.
void await_default_streams(PeerRoute route) {
  for (const CUcontext context : {route.target, route.source}) {
    if (!context) continue;
    const InContext current(context);
    driver().cuStreamSynchronize(CU_STREAM_LEGACY);
  }
}

// `size` is the call's own parameter, which cancels it when it is 0.
void copy_bytes(Call& call, std::size_t& size, bool is_peer_copy = false) {
  const Work& work = call.work;
  const CUdeviceptr target = work.extents.target.address, source = work.extents.source.address;
  // A captured copy happens when its graph is launched.
  const bool is_captured = call.is_capturing(work.stream);
  if (!is_captured) {
    PointerTables::instance().note_copy(work.extents.target, source,
                                        work.source_side == Work::Side::kDevice);
  }
  const auto extents = [&](Bytes first, Bytes count) {
    return CopyExtents{{target + first, count}, {source + first, count}};
  };
  CopyOptions options{.names_host = work.target_side == Work::Side::kHost ||
                                    work.source_side == Work::Side::kHost};
  const auto route = call.spans_gpus() ? peer_route(target, source) : std::nullopt;
  // Without peer access, only a peer copy can take mapped memory across. It cannot be captured.
  if (route && !is_peer_copy && !is_captured) {
    options.must_be_reissued = !can_reach(work.stream, target) || !can_reach(work.stream, source);
  }
  options.names_contexts = route && (is_peer_copy || options.must_be_reissued);
  const auto issue = [&](Bytes first, Bytes count, CUstream stream) {
    if (!options.names_contexts) {
      return driver().cuMemcpyAsync(target + first, source + first, count, stream);
    }
    if (first == 0 && !call.work.is_async) await_default_streams(*route);
    return driver().cuMemcpyPeerAsync(target + first, route->target, source + first, route->source,
                                      count, stream);
  };
  if (!run_in_pieces(call, options, size, extents, issue)) size = 0;
}

CUresult issue_block(const CUDA_MEMCPY2D& copy, CUstream stream) {
  return driver().cuMemcpy2DAsync(&copy, stream);
}
CUresult issue_block(const CUDA_MEMCPY3D& copy, CUstream stream) {
  return driver().cuMemcpy3DAsync(&copy, stream);
}
CUresult issue_block(const CUDA_MEMCPY3D_PEER& copy, CUstream stream) {
  return driver().cuMemcpy3DPeerAsync(&copy, stream);
}

// The same copy, with its offsets moved into its addresses. The driver looks an address up before
// it adds the offsets, and only the bytes that are copied need be mapped.
template <class Copy>
Copy without_offsets(Copy copy) {
  const CopyExtents extents = extents_of(copy);
  if (copy.dstMemoryType != CU_MEMORYTYPE_HOST && pagers().at(extents.target.address)) {
    copy.dstDevice = extents.target.address;
    copy.dstXInBytes = copy.dstY = 0;
    if constexpr (requires { copy.Depth; }) copy.dstZ = 0;
  }
  if (copy.srcMemoryType != CU_MEMORYTYPE_HOST && pagers().at(extents.source.address)) {
    copy.srcDevice = extents.source.address;
    copy.srcXInBytes = copy.srcY = 0;
    if constexpr (requires { copy.Depth; }) copy.srcZ = 0;
  }
  return copy;
}

template <class Params, class Copy>
void copy_block(Call& call, Params& params, Copy& stand_in) {
  if (!params.pCopy) return;
  const Copy& whole = *params.pCopy;
  Bytes planes = 1;
  if constexpr (requires { whole.Depth; }) planes = whole.Depth;
  const auto part = [&](Bytes first, Bytes count) {
    Copy copy = whole;
    if constexpr (requires { whole.Depth; }) {
      if (planes > 1) {
        copy.srcZ += first, copy.dstZ += first, copy.Depth = count;
        return copy;
      }
    }
    copy.srcY += first, copy.dstY += first, copy.Height = count;
    return copy;
  };
  const auto extents = [&](Bytes first, Bytes count) { return extents_of(part(first, count)); };
  const CopyOptions options{.names_contexts = requires { whole.srcContext; }};
  const auto issue = [&](Bytes first, Bytes count, CUstream stream) {
    if constexpr (requires { whole.srcContext; }) {
      if (first == 0 && !call.work.is_async)
        await_default_streams({whole.dstContext, whole.srcContext});
    }
    return issue_block(without_offsets(part(first, count)), stream);
  };
  const Bytes units = planes > 1 ? planes : whole.Height;
  stand_in = without_offsets(whole);
  if (!run_in_pieces(call, options, units, extents, issue)) stand_in.WidthInBytes = 0;
  params.pCopy = &stand_in;
}

// XLA's graphs clear a few bytes of each step's arrays, none of which could then move. A program
// can see the other kind of node, so this is only for stream-ordered memory.
// True if a kernel has been captured in its place, or the call has failed.
template <class Value>
bool capture_as_kernel(Call& call, Value value) {
  const Extent range = call.work.extents.target;
  if (!call.pager->is_ordered(range.address)) return false;
  const auto whole = call.pager->table().extent_of(range.address);
  CUcontext of_stream = nullptr;
  driver().cuStreamGetCtx(call.work.stream, &of_stream);
  if (!whole || !whole->contains(range) || range.size == 0 || range.address % sizeof value != 0 ||
      of_stream != call.pager->gpu().context() || of_stream != call.context) {
    return false;
  }
  const MemsetKernel& kernel = call.pager->memset_kernel();
  LoadedCode::instance().declare(kernel.function(), kernel.kName, kernel.kParameterSizes);
  call.operands.words() = {range.address};
  call.operands.add_launch({.id = kernel.function()});
  const std::uint32_t pattern = value * (~std::uint32_t{0} / static_cast<Value>(~Value{0}));
  if (call.use(call.work.stream)) call.answer(kernel.launch(range, pattern, call.work.stream));
  return true;
}

template <class Params, class Fill>
void fill_line(Call& call, Params& params, Fill fill) {
  const auto value = value_of(params);
  if (!call.is_capturing(call.work.stream)) {
    PointerTables::instance().forget(call.work.extents.target);
  } else if (capture_as_kernel(call, value)) {
    params.N = 0;
    return;
  }
  const auto extents = [&](Bytes first, Bytes count) {
    return CopyExtents{{params.dstDevice + first * sizeof value, count * sizeof value}, {}};
  };
  const auto issue = [&](Bytes first, Bytes count, CUstream stream) {
    return fill(params.dstDevice + first * sizeof value, value, count, stream);
  };
  if (!run_in_pieces(call, {}, params.N, extents, issue)) params.N = 0;
}

template <class Params, class Fill>
void fill_rows(Call& call, Params& params, Fill fill) {
  const auto value = value_of(params);
  const auto row = [&](Bytes index) { return params.dstDevice + index * params.dstPitch; };
  const auto extents = [&](Bytes first, Bytes count) {
    return CopyExtents{
        {row(first), span_of_rows(params.Width * sizeof value, count, params.dstPitch)}, {}};
  };
  const auto issue = [&](Bytes first, Bytes count, CUstream stream) {
    return fill(row(first), params.dstPitch, value, params.Width, count, stream);
  };
  if (!run_in_pieces(call, {}, params.Height, extents, issue)) params.Width = 0;
}

Extent extent_of(const CUmemcpy3DOperand& operand, const CUextent3D& size) {
  if (operand.type != CU_MEMCPY_OPERAND_TYPE_POINTER) return {};
  // Lengths count the other side's elements, which have up to 16 bytes.
  const auto& place = operand.op.ptr;
  const Bytes rows = std::max(place.layerHeight, size.height) * size.depth;
  return {place.ptr, rows * std::max(place.rowLength, size.width) * 16};
}

void add_copies(Handlers& handlers) {
  const auto bytes = [](Call& call, auto& p) { copy_bytes(call, p.ByteCount); };
  const auto peer_bytes = [](Call& call, auto& p) { copy_bytes(call, p.ByteCount, true); };
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpy, _ptds, bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyAsync, _ptsz, bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyHtoD_v2, _ptds, bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyHtoDAsync_v2, _ptsz, bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyDtoH_v2, _ptds, bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyDtoHAsync_v2, _ptsz, bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyDtoD_v2, _ptds, bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyDtoDAsync_v2, _ptsz, bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyPeer, _ptds, peer_bytes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyPeerAsync, _ptsz, peer_bytes);

  const auto rows = [](Call& call, auto& p) { copy_block(call, p, call.stand_in.copy_2d); };
  const auto planes = [](Call& call, auto& p) { copy_block(call, p, call.stand_in.copy_3d); };
  const auto peer = [](Call& call, auto& p) { copy_block(call, p, call.stand_in.copy_3d_peer); };
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpy2D_v2, _ptds, rows);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpy2DUnaligned_v2, _ptds, rows);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpy2DAsync_v2, _ptsz, rows);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpy3D_v2, _ptds, planes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpy3DAsync_v2, _ptsz, planes);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpy3DPeer, _ptds, peer);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpy3DPeerAsync, _ptsz, peer);

  const auto to_array = [](Call& call, auto& p) {
    call.operands.add_range({p.srcDevice, p.ByteCount});
    if (!call.use(nullptr)) p.ByteCount = 0;
  };
  const auto from_array = [](Call& call, auto& p) {
    call.operands.add_range({p.dstDevice, p.ByteCount});
    if (!call.use(nullptr)) p.ByteCount = 0;
  };
  OVERSUB_ON_BOTH(kWork, cuMemcpyDtoA_v2, _ptds, to_array);
  OVERSUB_ON_BOTH(kWork, cuMemcpyAtoD_v2, _ptds, from_array);

  const auto batch = [](Call& call, auto& p) {
    for (std::size_t index = 0; index < p.count; ++index) {
      const Extent target{p.dsts[index], p.sizes[index]};
      PointerTables::instance().note_copy(target, p.srcs[index]);
      name(call, {target, {p.srcs[index], p.sizes[index]}});
    }
    if (call.spans_gpus()) let_reach_operands(call, p.hStream);
    if (!call.use(p.hStream)) p.count = 0;
  };
  const auto batch_3d = [](Call& call, auto& p) {
    for (const CUDA_MEMCPY3D_BATCH_OP& copy : std::span(p.opList, p.numOps)) {
      name(call, {extent_of(copy.dst, copy.extent), extent_of(copy.src, copy.extent)});
    }
    if (call.spans_gpus()) let_reach_operands(call, p.hStream);
    if (!call.use(p.hStream)) p.numOps = 0;
  };
  OVERSUB_ON_BOTH(kWork, cuMemcpyBatchAsync, _ptsz, batch);
  OVERSUB_ON_BOTH(kWork, cuMemcpyBatchAsync_v2, _ptsz, batch);
  OVERSUB_ON_BOTH(kWork, cuMemcpy3DBatchAsync, _ptsz, batch_3d);
  OVERSUB_ON_BOTH(kWork, cuMemcpy3DBatchAsync_v2, _ptsz, batch_3d);

  // The attributes only allow the driver to read the source later, or give it hints.
  const auto attributed = [](Call& call, auto& p) { copy_bytes(call, p.size); };
  const auto attributed_3d = [](Call& call, auto& p) {
    if (!p.op) return;
    name(call, {extent_of(p.op->dst, p.op->extent), extent_of(p.op->src, p.op->extent)});
    if (call.spans_gpus()) let_reach_operands(call, p.hStream);
    if (call.use(p.hStream)) return;
    call.stand_in.batch_op = *p.op;
    call.stand_in.batch_op.extent.width = 0;
    p.op = &call.stand_in.batch_op;
  };
  OVERSUB_ON_BOTH(kDecodedWork, cuMemcpyWithAttributesAsync, _ptsz, attributed);
  OVERSUB_ON_BOTH(kWork, cuMemcpy3DWithAttributesAsync, _ptsz, attributed_3d);

  const auto decompress = [](Call& call, auto& p) {
    for (const CUmemDecompressParams& each : std::span(p.paramsArray, p.count)) {
      call.operands.add_range({(CUdeviceptr)each.src, each.srcNumBytes});
      call.operands.add_range({(CUdeviceptr)each.dst, each.dstNumBytes});
      call.operands.add_range({(CUdeviceptr)each.dstActBytes, sizeof *each.dstActBytes});
    }
    if (!call.use(p.stream)) p.count = 0;
  };
  OVERSUB_ON_BOTH(kWork, cuMemBatchDecompressAsync, _ptsz, decompress);
}

void add_memsets(Handlers& handlers) {
  const auto line_8 = [](Call& call, auto& p) { fill_line(call, p, driver().cuMemsetD8Async); };
  const auto line_16 = [](Call& call, auto& p) { fill_line(call, p, driver().cuMemsetD16Async); };
  const auto line_32 = [](Call& call, auto& p) { fill_line(call, p, driver().cuMemsetD32Async); };
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD8_v2, _ptds, line_8);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD8Async, _ptsz, line_8);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD16_v2, _ptds, line_16);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD16Async, _ptsz, line_16);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD32_v2, _ptds, line_32);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD32Async, _ptsz, line_32);

  const auto rows_8 = [](Call& call, auto& p) { fill_rows(call, p, driver().cuMemsetD2D8Async); };
  const auto rows_16 = [](Call& call, auto& p) { fill_rows(call, p, driver().cuMemsetD2D16Async); };
  const auto rows_32 = [](Call& call, auto& p) { fill_rows(call, p, driver().cuMemsetD2D32Async); };
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD2D8_v2, _ptds, rows_8);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD2D8Async, _ptsz, rows_8);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD2D16_v2, _ptds, rows_16);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD2D16Async, _ptsz, rows_16);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD2D32_v2, _ptds, rows_32);
  OVERSUB_ON_BOTH(kDecodedWork, cuMemsetD2D32Async, _ptsz, rows_32);
}

}  // namespace

void add_copy_handlers(Handlers& handlers) {
  add_copies(handlers);
  add_memsets(handlers);
}

}  // namespace oversub
