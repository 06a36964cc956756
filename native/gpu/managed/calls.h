#pragma once

#include "gpu/pager/table.h"

// The driver's calls for managed memory. They are kept out of `Driver`, so that nothing outside
// this layer can allocate any.
namespace oversub::managed {

// In place of a GPU's ordinal.
inline constexpr CUdevice kHost = CU_DEVICE_CPU;

CUresult allocate(CUdeviceptr* address, Bytes size);

// These use whichever form the driver has. They change speed and never results, so a failure is
// not an error.
bool prefetch(Extent range, CUdevice to, CUstream stream);
void advise(Extent range, CUmem_advise advice, CUdevice about);
void wait_in_stream(CUstream stream, CUevent event);

}  // namespace oversub::managed
