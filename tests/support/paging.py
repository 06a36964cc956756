"""Starts oversub in a test's child process, and gives it arrays that know what they should hold."""

import ctypes
import os
import types

import oversub
from oversub._native import gpu, host
from support.cuda import MiB


def start(device, host_room=None, **settings):
    """`host_room` is what the host budget leaves for chunks, beside what the process holds."""
    if host_room is not None:
        host.observe()
        settings["host_budget"] = host.usage().host.used + host_room + 16 * MiB
    oversub.start(device_budget=device, spill_dir=os.getcwd(), **settings)


def settle():
    """The statistics, once the pager's invariants have been checked."""
    assert gpu.audit() == ""
    return oversub.stats()


class Arrays:
    # Enough threads that the hook takes a kernel to touch all of its operand.
    GRID = 256

    def __init__(self, cuda, count, size):
        self.cuda, self.size = cuda, size
        self.pointers = [cuda.alloc(size) for _ in range(count)]
        self.seeds = [1000 * index for index in range(count)]
        self.result = cuda.pinned(8)
        for pointer, seed in zip(self.pointers, self.seeds, strict=True):
            cuda.launch("fill", pointer, size // 4, seed, grid=self.GRID)

    def update_all(self):
        for index, pointer in enumerate(self.pointers):
            self.cuda.launch("add", pointer, self.size // 4, 1, grid=self.GRID)
            self.seeds[index] += 1

    def check_all(self):
        for pointer, seed in zip(self.pointers, self.seeds, strict=True):
            self.cuda.launch("check", pointer, self.size // 4, seed, self.result, grid=self.GRID)
            self.cuda.synchronize(0)
        assert ctypes.c_uint64.from_address(self.result).value == 0

    @staticmethod
    def view(pointer, size):
        """What oversub.keep, prefetch and evict take."""
        interface = {"data": (pointer, False), "shape": (size,), "typestr": "|u1", "version": 3}
        return types.SimpleNamespace(__cuda_array_interface__=interface)
