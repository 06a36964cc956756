"""Starts oversub in a test's child process, and gives it arrays that know what they should hold."""

import contextlib
import ctypes
import os
import threading
import time
import types
from pathlib import Path

import oversub
from oversub._native import gpu, host
from oversub.runtime import host_arrays
from support.cuda import MiB


def start(device, host_room=None, kernels_of=None, **settings):
    """`host_room` is what the host budget leaves for chunks, beside what the process holds.

    That includes the compiled kernels of a Cuda that is given as `kernels_of`.
    """
    if host_room is not None:
        # In so little room the test's own buffers would go to disk, and blur the pager's figures.
        host_arrays.attach = lambda _: False
        if not hasattr(driver := ctypes.CDLL("libcuda.so.1"), "simCounter"):
            # The real CUPTI and PTX compiler take more host memory than a test leaves room for.
            start(device, **settings)
            driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 1)
        if kernels_of:
            start(device, **settings)
            kernels_of.kernel("fill")
        host.observe()
        settings["host_budget"] = host.usage().host.used + host_room + 16 * MiB
    oversub.start(device_budget=device, spill_dir=os.getcwd(), **settings)


def settle():
    """The statistics, once the pager's invariants have been checked."""
    assert gpu.audit() == ""
    return oversub.stats()


def said():
    """All that this child has written to stderr."""
    return os.pread(2, MiB, 0).decode()


def spill_files():
    """The links in /proc to this process's open files in the spill folder."""
    links = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().parent == Path.cwd():
                links.append(link)
    return links


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Background(threading.Thread):
    """Calls `function` on a new thread, where `context` is current."""

    def __init__(self, cuda, function, context=None):
        super().__init__(daemon=True)
        self._call = cuda, function, cuda.context if context is None else context
        self._value = self._error = None
        self.start()

    def run(self):
        cuda, function, context = self._call
        try:
            cuda.cuCtxSetCurrent(context)
            self._value = function()
        except BaseException as error:
            self._error = error

    def result(self):
        self.join()
        if self._error:
            raise self._error
        return self._value


class Array:
    """One allocation, which holds the pattern of `seed`. Its launches are not small ones."""

    def __init__(self, cuda, size=4 * MiB, seed=1, stream=0, pointer=None):
        self.cuda, self.size, self.words = cuda, size, size // 4
        self.pointer = pointer or cuda.alloc(size)
        self.__cuda_array_interface__ = Arrays.view(self.pointer, size).__cuda_array_interface__
        self._wrong = None
        self.fill(seed, stream)

    def launch(self, kernel, *values, **options):
        self.cuda.launch(kernel, self.pointer, self.words, *values, grid=Arrays.GRID, **options)

    def fill(self, seed, stream=0):
        self.launch("fill", seed, stream=stream)
        self.seed = seed

    def add(self, value=1, **options):
        self.launch("add", value, **options)
        self.seed += value

    def check(self, added=0):
        """`added` is what other kernels should have added since."""
        self.seed += added
        self.cuda.synchronize()
        self._wrong = self._wrong or self.cuda.pinned(8)
        self.launch("check", self.seed, self._wrong)
        self.cuda.synchronize(0)
        assert ctypes.c_uint64.from_address(self._wrong).value == 0

    def free(self):
        self.cuda.free(self.pointer)


def evicted(cuda, count=1, size=4 * MiB):
    """New arrays that are off the GPU. Under `torture`, they stay unmapped until they are named."""
    arrays = [Array(cuda, size, seed=1000 * index) for index in range(count)]
    for array in arrays:
        oversub.evict(array)
    return arrays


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
