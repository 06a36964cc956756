"""The few words of CuPy that the shared cases need."""

import cupy as cp
from support import COOLING_LAUNCHES, noise

OutOfMemoryError = cp.cuda.memory.OutOfMemoryError


def synchronize():
    cp.cuda.Device().synchronize()


def reset():
    synchronize()
    cp.get_default_memory_pool().free_all_blocks()


def cool():
    """Launches on other data, which under torture takes all else off the GPU."""
    scratch = cp.zeros(1, cp.float32)
    for _ in range(COOLING_LAUNCHES):
        scratch += 1


def cold(values):
    array = cp.asarray(values)
    cool()
    return array


def random(*shape, seed=0):
    return cold(noise(*shape, seed=seed))


def empty(size):
    return cp.empty(size // 4, cp.float32)


def full(size, value):
    return cp.full(size // 4, value, cp.float32)


def on_new_stream():
    return cp.cuda.Stream(non_blocking=True)
