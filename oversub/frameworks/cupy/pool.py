"""CuPy's default memory pool, arranged so that the pager can tell arrays apart.

CuPy's own pool cuts any array out of any cached block, so a scalar can pin gigabytes, and naming it
names them all. Here a large array has its allocation to itself, and small ones share slabs.
"""

import functools
import threading
from typing import Any

import cupy
from cupy.cuda import Memory, MemoryPointer, MemoryPool, UnownedMemory, runtime
from cupy.cuda.memory import OutOfMemoryError

from oversub._native import attribution, gpu
from oversub.config.sizes import MIB
from oversub.frameworks import pool_observers
from oversub.frameworks.releases import require_supported

_LARGE = 2 * MIB
_SLAB = 8 * MIB
_SLABS_IN_LIMIT = 32  # A slab's unused part counts against the pool's limit, so it must be small.
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which makes a pool empty its cache and retry.


class _NoSlabHasRoomError(Exception):
    pass


class _UnhookedMemory:
    """Memory that the pager placed without the hook."""

    def __init__(self, size: int) -> None:
        self.address = gpu.allocate_unhooked(size)
        if not self.address:
            raise runtime.CUDARuntimeError(_OUT_OF_MEMORY)

    def __del__(self, free: Any = gpu.free_unhooked) -> None:
        free(self.address)


def _allocate(size: int) -> Any:
    if not cupy.cuda.driver.ctxGetCurrent():
        runtime.free(0)  # Makes this thread's context current.
    if not gpu.needs_adapters():
        return MemoryPointer(Memory(size), 0)
    owner = _UnhookedMemory(size)
    return MemoryPointer(UnownedMemory(owner.address, size, owner, runtime.getDevice()), 0)


def _explained(error: Any) -> Any:
    if reason := gpu.take_refusal():
        error.args = (f"{error} oversub: {reason}",)
    return error


class Pool(MemoryPool):  # type: ignore[misc]
    """Stands in for the default pool. Its statistics include those of the pool that it replaced.

    That pool also keeps the limit, which is on all the parts together.
    """

    def __init__(self, replaced: Any) -> None:
        super().__init__()
        self._small = MemoryPool(self._grow_small)
        self._large = MemoryPool(self._grow)
        self._replaced = replaced
        self._parts = (self._small, self._large, replaced)
        self._choosing = threading.RLock()
        self.malloc = attribution.watched(self._malloc_any)
        small_malloc = pool_observers.watched_if_tracing(self._small.malloc)
        self.allocator = gpu.small_first(_LARGE, small_malloc, self.malloc)
        """The same as `malloc`, but faster."""

    def _grow(self, size: int) -> Any:
        """The part that asks has counted `size` already."""
        if 0 < self.get_limit() < self.total_bytes():
            raise runtime.CUDARuntimeError(_OUT_OF_MEMORY)
        return _allocate(size)

    def _grow_small(self, size: int) -> Any:
        if size < _LARGE and self._slab_size():
            raise _NoSlabHasRoomError
        return self._grow(size)

    def _slab_size(self) -> int:
        """Zero near the limit, where each array takes only its own size."""
        if not (limit := self.get_limit()):
            return _SLAB
        share = max(0, limit - self.total_bytes()) // _SLABS_IN_LIMIT
        return min(_SLAB, share - share % _LARGE)

    def _malloc_any(self, size: int) -> Any:
        try:
            if size >= _LARGE:
                return self._malloc_large(size)
            while True:
                try:
                    memory = self._small.malloc(size)
                except _NoSlabHasRoomError:
                    self._small.malloc(self._slab_size())  # Dropped at once, to be cut up.
                else:
                    gpu.forget_pointers(memory.ptr, size)
                    return memory
        except OutOfMemoryError:
            if not self._make_room():
                error = OutOfMemoryError(size, self.total_bytes(), self.get_limit())
                raise _explained(error) from None
        return self._malloc_any(size)

    def _make_room(self) -> bool:
        """Whether another try is worth it. A part that fails has emptied only its own cache."""
        before = self.total_bytes()
        self.free_all_blocks()
        # CUPY_GPU_MEMORY_LIMIT gives each part a limit of its own, which may be out of date.
        limited = [part for part in (self._small, self._large) if part.get_limit()]
        for part in limited:
            part.set_limit(0)
        return bool(limited) or self.total_bytes() < before

    def _malloc_large(self, size: int) -> Any:
        set_aside = []
        with self._choosing:
            try:
                while True:
                    memory = self._large.malloc(size)
                    whole = gpu.allocation_size(memory.ptr)
                    if whole <= memory.mem.size:
                        break
                    # The pool has cut a larger block. Take all of it, and use it if it is close.
                    del memory
                    memory = self._large.malloc(whole)
                    if whole <= size + size // 4:
                        break
                    set_aside.append(memory)
                    del memory
            finally:
                set_aside.clear()
        memory.mem.in_use = gpu.BlockInUse(memory.ptr, whole)
        return memory

    def free_all_blocks(self, stream: Any = None) -> None:
        for part in self._parts:
            part.free_all_blocks(stream)

    def n_free_blocks(self) -> int:
        return sum(part.n_free_blocks() for part in self._parts)

    def used_bytes(self) -> int:
        return sum(part.used_bytes() for part in self._parts)

    def free_bytes(self) -> int:
        return sum(part.free_bytes() for part in self._parts)

    def total_bytes(self) -> int:
        return sum(part.total_bytes() for part in self._parts)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        self._replaced.set_limit(size, fraction)

    def get_limit(self) -> int:
        return int(self._replaced.get_limit())


@functools.cache
def install() -> Pool:
    """Make ours the default pool, and the allocator too unless the program has chosen its own."""
    require_supported(cupy)
    replaced = cupy.get_default_memory_pool()
    pool = cupy._default_memory_pool = Pool(replaced)
    if getattr(cupy.cuda.get_allocator(), "__self__", None) is replaced:
        cupy.cuda.set_allocator(pool.allocator)
    return pool
