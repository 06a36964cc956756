#pragma once

// CUPTI's ids and parameter structs for the driver's calls.

#include <cuda.h>

// The structs of retired calls name these, which only the driver's own build defines.
using CUdeviceptr_v1 = unsigned int;
struct CUDA_MEMCPY2D_v1;
struct CUDA_MEMCPY3D_v1;
struct CUDA_ARRAY_DESCRIPTOR_v1;
struct CUDA_ARRAY3D_DESCRIPTOR_v1;

#include <cupti_driver_cbid.h>
#include <generated_cuda_meta.h>
