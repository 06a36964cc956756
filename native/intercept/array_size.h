#pragma once

#include <cuda.h>

#include <algorithm>

#include "base/bytes.h"

namespace oversub {

// About what the CUDA array takes that a call's parameters describe. The driver does not say.
template <class Params>
Bytes size_of_array(const Params& params) {
  const auto size_of = [](const auto* array) -> Bytes {
    if (!array) return 0;
    const CUarray_format format = array->Format;
    const bool has_32_bits = format == CU_AD_FORMAT_UNSIGNED_INT32 ||
                             format == CU_AD_FORMAT_SIGNED_INT32 || format == CU_AD_FORMAT_FLOAT;
    const bool has_16_bits = format == CU_AD_FORMAT_UNSIGNED_INT16 ||
                             format == CU_AD_FORMAT_SIGNED_INT16 || format == CU_AD_FORMAT_HALF;
    Bytes size = array->Width * std::max<Bytes>(array->Height, 1) * array->NumChannels;
    if constexpr (requires { array->Depth; }) {
      // The program maps the memory of these itself.
      if (array->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
      size *= std::max<Bytes>(array->Depth, 1);
    }
    return size * (has_32_bits ? 4 : has_16_bits ? 2 : 1);
  };
  if constexpr (requires { params.pAllocateArray; }) {
    return size_of(params.pAllocateArray);
  } else {
    return size_of(params.pMipmappedArrayDesc) / 3 * (params.numMipmapLevels > 1 ? 4 : 3);
  }
}

}  // namespace oversub
