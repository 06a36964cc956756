"""The statuses, constants and structs of cuda.h that tests use."""

import ctypes
import enum
from ctypes import c_int, c_uint, c_uint64


class Status(enum.IntEnum):
    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEINITIALIZED = 4
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    CONTEXT_IS_DESTROYED = 709
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    NOT_PERMITTED = 800
    NOT_SUPPORTED = 801
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_UNJOINED = 904
    CAPTURE_ISOLATION = 905
    CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    GRAPH_EXEC_UPDATE_FAILURE = 910
    UNKNOWN = 999


LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
MEMORY_HOST, MEMORY_DEVICE, MEMORY_UNIFIED = 1, 2, 4
DEVICE, HOST_NUMA = 1, 3  # Location types.
CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED = range(3)
NODE_KERNEL, NODE_MEMCPY, NODE_MEMSET, NODE_HOST, NODE_GRAPH = range(5)
POINTER_MEMORY_TYPE, POINTER_DEVICE_POINTER, POINTER_IS_MANAGED, POINTER_ORDINAL = 2, 3, 8, 9
POINTER_SYNC_MEMOPS = 6


def struct(name, fields):
    """Fields are 64-bit unless their name ends in `:32`."""
    layout = [(f.removesuffix(":32"), c_uint if ":" in f else c_uint64) for f in fields.split()]
    return type(name, (ctypes.Structure,), {"_fields_": layout})


def _sides(fields):
    return " ".join(side + field for side in ("src", "dst") for field in fields.split())


_DIMENSIONS = "grid:32 grid_y:32 grid_z:32 block:32 block_y:32 block_z:32 shared:32"

AllocationProp = struct("AllocationProp", "type:32 handle_types:32 location:32 id:32 win32 flags")
PoolProps = struct(
    "PoolProps", "type:32 handle_types:32 location:32 id:32 win32 max_size r0 r1 r2 r3 r4 r5 r6"
)
AccessDesc = struct("AccessDesc", "location:32 id:32 flags:32")
Copy2D = struct("Copy2D", _sides("X Y Type:32 Host Device Array Pitch") + " width height")
Copy3D = struct(
    "Copy3D",
    _sides("X Y Z LOD Type:32 Host Device Array Reserved Pitch Height") + " width height depth",
)
LaunchConfig = struct("LaunchConfig", f"{_DIMENSIONS} stream attributes attribute_count:32")
KernelNode = struct("KernelNode", f"function {_DIMENSIONS} arguments extra kernel context")
MemsetNode = struct("MemsetNode", "dst pitch value:32 element_size:32 width height")
AddOperands = struct("AddOperands", "value:32 to source count")  # Of the kernel add_struct.


class CallbackData(ctypes.Structure):
    _fields_ = (
        ("site", c_int),
        ("function", ctypes.c_char_p),
        ("params", ctypes.c_void_p),
        ("status", ctypes.POINTER(c_int)),
        ("symbol", ctypes.c_char_p),
        ("context", c_uint64),
        ("context_uid", c_uint),
        ("correlation", ctypes.POINTER(c_uint64)),
        ("correlation_id", c_uint),
    )
