"""Runs the stand-in for CuPy under oversub, with a model of the hook that judges every launch."""

import itertools
import weakref
from unittest import mock

import numpy as np

from oversub._native import gpu
from support import paging
from support.cuda import MiB
from support.fake_cupy import api, random
from support.model_pager import ModelPager

KIB = 1024
PAST_THE_BUDGETS = 256 * MiB  # The real ones. The gates tile only while the data exceeds them.


class ModelHook(ModelPager):
    """Each array has an allocation of its own. A launch names those of its operands, or just their
    declared ranges. One that names more than the capacity is cancelled if guarded, and else fails.
    """

    def __init__(self, cuda):
        super().__init__(capacity=224 * KIB, device=2 * MiB, granule=KIB, large=32 * KIB)
        self.cuda = cuda
        self._allocations = weakref.WeakValueDictionary()
        self._serials = itertools.count()
        self._declared, self._guarded_since, self._cancelled = [], None, 0

    def with_capacity(self, capacity):
        return mock.patch.object(self, "_capacity", capacity)

    def host_budget(self):
        return self._capacity

    def allocated(self, memory):
        memory.serial = next(self._serials)
        self._allocations[memory.ptr] = memory

    def allocation_of(self, address):
        memory = self._memory_at(address)
        return memory.ptr, memory.size

    def declare(self, ranges, guarded):
        self._declared = ranges
        if not guarded or self._guarded_since is None:
            self._guarded_since = next(self._serials) if guarded else None
        cancelled, self._cancelled = self._cancelled, 0
        return cancelled

    def copy(self):
        if not gpu.exceeds_memory():
            self.cuda.launch("fill", 0, 0, 0, grid=1)  # The gates ask the real hook if any began.
        return not self._cancelled

    def launch(self, arrays):
        if not self.copy():
            return False
        need = self.footprint([r for array in arrays if array.size for r in self._named(array)])
        if need > self.capacity():
            assert self._guarded_since is not None, f"an unguarded launch names {need} bytes"
            self._cancelled = need
        return not self._cancelled

    def _memory_at(self, address):
        return self._allocations.get(address) or next(
            each for each in self._allocations.values() if 0 <= address - each.ptr < each.size
        )

    def _named(self, array):
        memory = self._memory_at(array.data.mem.ptr)
        if declared := [r for r in self._declared if 0 <= r[0] - memory.ptr < memory.size]:
            assert _covers(declared, array), "a fault: the launch reaches past its declared ranges"
            return declared
        is_bystander = memory.serial < (self._guarded_since or 0)
        assert not is_bystander or memory.size <= self.capacity(), "a fault: nothing is declared"
        return [(memory.ptr, memory.size)]


def _covers(ranges, array):
    """Shares no arithmetic with the product."""
    shift = array.data.ptr - array.values.ctypes.data
    low, high = (shift + bound for bound in np.lib.array_utils.byte_bounds(array.values))
    if any(start <= low and high <= start + size for start, size in ranges):
        return True
    addresses = np.array(array.data.ptr)
    for length, stride in zip(array.shape, array.strides, strict=True):
        addresses = addresses[..., None] + stride * np.arange(length if stride else 1)
    starts, sizes = np.array(sorted(ranges)).T
    reached = np.maximum.accumulate(starts + sizes)
    before = np.searchsorted(starts, addresses, "right") - 1
    return (before >= 0).all() and (addresses + array.itemsize <= reached[before]).all()


def start(cuda):
    """Returns CuPy and the hook, once oversub has adapted CuPy as it does the real one."""
    hook = ModelHook(cuda)
    cupy = api.install(cuda, hook)
    with mock.patch("oversub.outofcore.pager.NativePager", lambda: hook):
        paging.start(device="32M", host_room=128 * MiB)
    assert paging.said() == ""
    mock.patch("oversub.frameworks.cupy.fills._CURAND_PERIOD", random.THREADS).start()
    return cupy, hook
