"""CuPy's pinned memory pool, bounded.

CuPy stages each upload whole in pinned memory, rounds that up to a power of two and keeps it. Here
the pool has a fixed size. Past it, an upload goes through the driver's own small staging buffers,
and pinned memory that the program asks for is allocated at its real size.
"""

import os
import sys
from types import FrameType
from typing import Any

import cupy
from cupy.cuda import PinnedMemory, PinnedMemoryPointer, PinnedMemoryPool, runtime

from oversub._native import gpu
from oversub.config.sizes import MIB

_POOL_SIZE = 256 * MIB
_PORTABLE = 1  # cudaHostAllocPortable
# The functions that upload, and the parameter that each takes its data in.
_UPLOADS = {
    cupy.array.__code__: "obj",
    cupy.asarray.__code__: "a",
    cupy.asanyarray.__code__: "a",
}


class _PoolIsFullError(Exception):
    pass


def _can_upload_without_staging(caller: FrameType) -> bool:
    """CuPy copies directly when it is given no buffer, but fails to for a list of arrays."""
    parameter = _UPLOADS.get(caller.f_code)
    return parameter is not None and not isinstance(caller.f_locals[parameter], list | tuple)


class Pool(PinnedMemoryPool):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(self._grow)
        self._held = 0
        self._filled_in = 0

    def empty(self) -> None:
        """Not in a fork of the process that filled it, where CUDA does not work."""
        if self._filled_in == os.getpid():
            self.free_all_blocks()

    def _grow(self, size: int) -> Any:
        if self._held + size > _POOL_SIZE:
            raise _PoolIsFullError
        self._filled_in = os.getpid()
        return PinnedMemoryPointer(_CountedMemory(size, self), 0)

    def malloc(self, size: int) -> Any:
        try:
            return super().malloc(size)
        except (_PoolIsFullError, runtime.CUDARuntimeError):
            if _can_upload_without_staging(sys._getframe(1)):
                return None
        try:
            return PinnedMemoryPointer(PinnedMemory(size, _PORTABLE), 0)
        except runtime.CUDARuntimeError as error:
            if reason := gpu.take_refusal():
                error.args = (f"{error}. oversub: {reason}",)
            raise


class _CountedMemory(PinnedMemory):  # type: ignore[misc]
    counted = 0

    def __init__(self, size: int, pool: Pool) -> None:
        self.pool = pool
        super().__init__(size, _PORTABLE)
        self.counted = size
        pool._held += size

    def __del__(self) -> None:
        self.pool._held -= self.counted
        super().__del__()


def install() -> Pool:
    pool = cupy._default_pinned_memory_pool = Pool()
    cupy.cuda.set_pinned_memory_allocator(pool.malloc)
    return pool
