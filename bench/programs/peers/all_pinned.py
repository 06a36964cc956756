"""Runs a CuPy program with its data in pinned host memory: `all_pinned.py PROGRAM [ARGUMENTS]`.

Scratch space, such as the random generator's state, stays on the GPU.
"""

import runpy
import sys

import cupy as cp

SMALLEST_DATA = 64 * 2**20
MAPPED = 2  # cudaHostAllocMapped


def allocate_pinned(size: int) -> cp.cuda.MemoryPointer:
    pinned = cp.cuda.PinnedMemory(size, MAPPED)
    return cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(pinned.ptr, size, pinned, 0), 0)


data, scratch = cp.cuda.MemoryPool(allocate_pinned), cp.get_default_memory_pool()
cp.cuda.set_allocator(lambda size: (data if size >= SMALLEST_DATA else scratch).malloc(size))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
