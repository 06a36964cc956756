#pragma once

#include "gpu/pager/address_space.h"

// The bytes that the driver's 2D and 3D copies span. A CUDA array spans none.
namespace oversub {

struct CopyExtents {
  Extent target;
  Extent source;
};

inline Bytes span_of_rows(Bytes width, Bytes rows, Bytes pitch) {
  return width == 0 || rows == 0 ? 0 : (rows - 1) * pitch + width;
}

template <class Copy>
CopyExtents extents_of(const Copy& copy) {
  const auto side = [&](CUmemorytype type, const void* host, CUdeviceptr device, Bytes offset,
                        Bytes pitch) -> Extent {
    if (type == CU_MEMORYTYPE_ARRAY) return {};
    const CUdeviceptr base =
        type == CU_MEMORYTYPE_HOST ? reinterpret_cast<CUdeviceptr>(host) : device;
    return {base + offset, span_of_rows(copy.WidthInBytes, copy.Height, pitch)};
  };
  CopyExtents extents{side(copy.dstMemoryType, copy.dstHost, copy.dstDevice,
                           copy.dstY * copy.dstPitch + copy.dstXInBytes, copy.dstPitch),
                      side(copy.srcMemoryType, copy.srcHost, copy.srcDevice,
                           copy.srcY * copy.srcPitch + copy.srcXInBytes, copy.srcPitch)};
  if constexpr (requires { copy.Depth; }) {
    const auto stack = [&](Extent& plane, Bytes first, Bytes stride) {
      plane = {plane.address + first * stride, span_of_rows(plane.size, copy.Depth, stride)};
    };
    stack(extents.target, copy.dstZ, copy.dstPitch * copy.dstHeight);
    stack(extents.source, copy.srcZ, copy.srcPitch * copy.srcHeight);
  }
  return extents;
}

}  // namespace oversub
