#pragma once

// Calls that are newer than the headers we build with, as CUPTI 13.5 declares them.

#include "driver/call_params.h"

enum {
  CUPTI_DRIVER_TRACE_CBID_cuMulticastBindAddr_v2 = 821,
  CUPTI_DRIVER_TRACE_CBID_cuLaunchHostFunc_v2 = 831,
  CUPTI_DRIVER_TRACE_CBID_cuLaunchHostFunc_v2_ptsz = 832,
  CUPTI_DRIVER_TRACE_CBID_cuMemcpyWithAttributesAsync = 837,
  CUPTI_DRIVER_TRACE_CBID_cuMemcpyWithAttributesAsync_ptsz = 838,
  CUPTI_DRIVER_TRACE_CBID_cuMemcpy3DWithAttributesAsync = 839,
  CUPTI_DRIVER_TRACE_CBID_cuMemcpy3DWithAttributesAsync_ptsz = 840,
  CUPTI_DRIVER_TRACE_CBID_cuStreamBeginRecaptureToGraph = 846,
  CUPTI_DRIVER_TRACE_CBID_cuStreamBeginRecaptureToGraph_ptsz = 847,
  CUPTI_DRIVER_TRACE_CBID_cuLogicalEndpointBindAddr = 853,
  CUPTI_DRIVER_TRACE_CBID_cuGraphAddNode_v3 = 863,
  CUPTI_DRIVER_TRACE_CBID_cuGraphNodeSetParams_v2 = 864,
};

struct cuLaunchHostFunc_v2_params {
  CUstream hStream;
  CUhostFn fn;
  void* userData;
  unsigned syncMode;
};

struct cuMemcpyWithAttributesAsync_params {
  CUdeviceptr dst;
  CUdeviceptr src;
  size_t size;
  CUmemcpyAttributes* attr;
  CUstream hStream;
};

struct cuMemcpy3DWithAttributesAsync_params {
  CUDA_MEMCPY3D_BATCH_OP* op;
  unsigned long long flags;
  CUstream hStream;
};

struct cuStreamBeginRecaptureToGraph_params {
  CUstream hStream;
  CUstreamCaptureMode mode;
  CUgraph hGraph;
  void* callbackFunc;
  void* userData;
};

using cuGraphAddNode_v3_params = cuGraphAddNode_v2_params;
using cuGraphNodeSetParams_v2_params = cuGraphNodeSetParams_params;

namespace oversub {

// Room for the ids of releases to come.
inline constexpr unsigned kCallIds = 2048;

// The other calls up to 13.5 that have a public declaration. None uses memory through an address.
inline constexpr unsigned kHarmlessNewerCalls[] = {
    807, 808, 809, 810, 811, 812, 813,  // Resources of streams, and ids of graphs and nodes.
    820, 822,                           // cuMulticastBindMem_v2, cuDevSmResourceSplit.
    835, 836, 841,                      // Parameters of kernels and nodes.
    842, 843, 844, 845,                 // Core dumps.
    848, 849, 850, 851, 852, 854, 855, 856, 857, 858, 859,  // Logical endpoints.
    860, 861, 865, 866, 867,                                // Locations, checkpoints and fabrics.
};

}  // namespace oversub
