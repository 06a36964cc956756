"""For tests of managed memory, which can hang a GPU that others share."""

import ctypes
import os

from support.cuda import OUT

CONSENT = "OVERSUB_TEST_MANAGED"


def allowed_on_hardware():
    return os.environ.get(CONSENT) == "1"


def require_consent(cuda):
    if not (cuda.simulated or allowed_on_hardware()):
        raise PermissionError(f"managed memory on a real GPU needs {CONSENT}=1")


def start_managed(cuda, device="32M", host_room=None, **settings):
    from support import paging  # Late: pytest's own process need not load oversub.

    require_consent(cuda)
    os.environ.pop("OVERSUB_MEMORY", None)
    if not cuda.simulated:
        cuda.kernel("fill")  # Compiling takes host memory.
    paging.start(device, host_room, **{"memory": "managed"} | settings)


def allocate_managed(cuda, size):
    """As a program does for itself."""
    require_consent(cuda)
    return cuda.cuMemAllocManaged(OUT, size, 1)


def on_device(cuda, pointer, size):
    """How much of a managed range is on the simulated GPU, once all work has finished."""
    cuda.synchronize()
    cuda.library.simManagedOnDevice.restype = ctypes.c_int64
    return cuda.library.simManagedOnDevice(ctypes.c_uint64(pointer), ctypes.c_uint64(size))
