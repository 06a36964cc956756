"""A stand-in for CuPy, on the simulated driver.

This file has what the memory adapter touches, and needs no NumPy. `api.install` adds the arrays and
kernels that tiling touches.

The pool behaves as CuPy's does where that matters: best fit, blocks cut and joined again, a limit
that a new segment counts against before it is allocated, and one retry with an emptied cache after
the runtime's error for no memory.
"""

import os
import sys
import types

from support.cuda import CudaError


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory (total {total}, limit {limit}) allocating {size} bytes.")


class Memory:
    cuda = None
    ptr = 0

    def __init__(self, size):
        try:
            self.ptr, self.size = self.cuda.alloc(size), size
        except CudaError as error:
            raise CUDARuntimeError(error.status) from None

    def __del__(self):
        self.cuda.status.cuMemFree_v2(self.ptr)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device):
        self.ptr, self.size, self.owner = ptr, size, owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class PooledMemory:
    device_id = 0

    def __init__(self, taken, ptr, size):
        self._taken, self.ptr, self.size = taken, ptr, size
        taken[ptr] = size

    def __del__(self):
        del self._taken[self.ptr]


class MemoryPool:
    def __init__(self, allocator=None):
        self._allocate = allocator or (lambda size: MemoryPointer(Memory(size), 0))
        self._segments = {}  # Each with the sizes of its blocks in use, by address.
        self._limit = int(os.environ.get("CUPY_GPU_MEMORY_LIMIT", 0))
        self._growing = 0

    def _gaps(self):
        for segment, taken in self._segments.items():
            start = segment.ptr
            for ptr, size in [*sorted(taken.items()), (segment.ptr + segment.size, 0)]:
                yield ptr - start, start, taken
                start = ptr + size

    def malloc(self, size):
        size = -(-size // 512) * 512
        if not any(gap[0] >= size for gap in self._gaps()):
            self._segments[self._grow(size)] = {}
        _, ptr, taken = min(gap for gap in self._gaps() if gap[0] >= size)
        return MemoryPointer(PooledMemory(taken, ptr, size), 0)

    def _grow(self, size):
        for _ in range(2):
            self._growing = size
            try:
                if not 0 < self._limit < self.total_bytes():
                    return self._allocate(size).mem
            except CUDARuntimeError:
                pass
            finally:
                self._growing = 0
            self.free_all_blocks()
        raise OutOfMemoryError(size, self.total_bytes(), self._limit)

    def set_limit(self, size=None, fraction=None):
        self._limit = size or 0

    def get_limit(self):
        return self._limit

    def free_all_blocks(self, stream=None):
        self._segments = {segment: taken for segment, taken in self._segments.items() if taken}

    def used_bytes(self):
        return sum(sum(taken.values()) for taken in self._segments.values())

    def total_bytes(self):
        return self._growing + sum(segment.size for segment in self._segments)


def install(cuda, version="14.2.0"):
    Memory.cuda = cuda
    cupy = sys.modules["cupy"] = types.ModuleType("cupy")
    cupy.__version__ = version
    cupy._default_memory_pool = MemoryPool()
    cupy.get_default_memory_pool = lambda: cupy._default_memory_pool
    allocators = [cupy._default_memory_pool.malloc]
    cupy.cuda = sys.modules["cupy.cuda"] = types.SimpleNamespace(
        Memory=Memory,
        MemoryPointer=MemoryPointer,
        MemoryPool=MemoryPool,
        UnownedMemory=UnownedMemory,
        driver=types.SimpleNamespace(ctxGetCurrent=lambda: cuda.context),
        runtime=types.SimpleNamespace(CUDARuntimeError=CUDARuntimeError, getDevice=lambda: 0),
        get_allocator=lambda: allocators[-1],
        set_allocator=allocators.append,
    )
    sys.modules["cupy.cuda.memory"] = types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
    return cupy
