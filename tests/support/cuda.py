"""A thin wrapper of whichever libcuda.so.1 the loader finds.

Any driver function is a method that raises CudaError, and returns what was written to its OUT
arguments: `pointer = cuda.cuMemAlloc_v2(OUT, size)`. `cuda.status.cuMemFree_v2(pointer)` returns
the status instead. Sizes are in bytes; the kernels' counts are in 32-bit words.
"""

import contextlib
import ctypes
import functools
from ctypes import c_int, c_uint32, c_uint64
from pathlib import Path

from support import abi
from support.abi import Status

MiB = 1 << 20
OUT = c_uint64  # An unsigned output of any width; any other ctypes type is an output too.
OUT_INT = c_int
GRID, BLOCK = 64, 256
_PTX = Path(__file__).parent.parent / "sim"


class CudaError(Exception):
    def __init__(self, function, status):
        super().__init__(f"{function}: {status!r}")
        self.status = status


def pattern(count, seed, first=0):
    """The bytes of `count` words that the kernel `fill` writes, from index `first`."""
    import numpy as np  # Late, so that programs that measure their own memory stay small.

    index = np.arange(first, first + count, dtype=np.uint32)
    return (index * np.uint32(2654435761) + np.uint32(seed % 2**32)).tobytes()


def pointers_to(values):
    """A `void*[]` of the addresses of ctypes values, which it keeps alive."""
    array = (c_uint64 * len(values))(*map(ctypes.addressof, values))
    array.values = values
    return array


def arguments(*values):
    """A launch's kernelParams. An int serves a parameter of either width."""
    return pointers_to([c_uint64(v) if isinstance(v, int) else v for v in values])


def _to_c(value):
    if isinstance(value, int):
        return c_uint64(value)
    by_reference = isinstance(value, ctypes.Structure | c_uint64 | c_int | ctypes.c_char_p)
    return ctypes.byref(value) if by_reference else value


class Statuses:
    """A library's functions, taking ints by value and ctypes numbers and structs by reference."""

    def __init__(self, library):
        self._library = library

    def __getattr__(self, name):
        function = getattr(self._library, name)

        def call(*values):
            status = function(*(_to_c(v() if isinstance(v, type) else v) for v in values))
            with contextlib.suppress(ValueError):
                return Status(status)
            return status

        return call


class Cuda:
    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.status = Statuses(self.library)
        self.simulated = hasattr(self.library, "simCounter")
        self.context = None
        self._kernels = {}
        self._spare_words = {}

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, name, *given):
        values = [v() if isinstance(v, type) else v for v in given]
        if status := getattr(self.status, name)(*values):
            raise CudaError(name, status)
        outputs = [
            v if isinstance(v, ctypes.Structure) else v.value
            for v, asked in zip(values, given, strict=True)
            if isinstance(asked, type)
        ]
        return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None

    def start(self, device=0):
        """Makes the primary context current; other threads call it too."""
        self.cuInit(0)
        self.context = self.cuDevicePrimaryCtxRetain(OUT, device)
        self.cuCtxSetCurrent(self.context)
        return self

    def alloc(self, size):
        return self.cuMemAlloc_v2(OUT, size)

    def free(self, pointer):
        self.cuMemFree_v2(pointer)

    def pinned(self, size):
        """Zeroed host memory that kernels can use at the same address."""
        pointer = self.cuMemHostAlloc(OUT, size, 3)
        ctypes.memset(pointer, 0, size)
        return pointer

    def upload(self, pointer, data):
        self.cuMemcpyHtoD_v2(pointer, data, len(data))
        self.synchronize(0)  # A copy from pageable memory returns before it has arrived.

    def download(self, pointer, size):
        buffer = ctypes.create_string_buffer(size)
        self.cuMemcpyDtoH_v2(buffer, pointer, size)
        return buffer.raw

    def stream(self, blocking=False):
        return self.cuStreamCreate(OUT, 0 if blocking else 1)

    def record(self, stream=0):
        event = self.cuEventCreate(OUT, 2)
        self.cuEventRecord(event, stream)
        return event

    def synchronize(self, stream=None):
        """Waits for one stream, or for the context."""
        if stream is None:
            self.cuCtxSynchronize()
        else:
            self.cuStreamSynchronize(stream)

    def reserve(self, size):
        return self.cuMemAddressReserve(OUT, size, 0, 0, 0)

    def create(self, size, location=abi.DEVICE):
        return self.cuMemCreate(OUT, size, abi.AllocationProp(type=1, location=location), 0)

    def map(self, pointer, size, handle, access=(abi.DEVICE,)):
        self.cuMemMap(pointer, size, 0, handle, 0)
        for location in access:
            self.set_access(pointer, size, location)

    def set_access(self, pointer, size, location=abi.DEVICE, flags=3):
        self.cuMemSetAccess(pointer, size, abi.AccessDesc(location, 0, flags), 1)

    def kernel(self, name):
        """A function of kernels.ptx, or of sim_only.ptx, in the current context."""
        key = self.cuCtxGetId(0, OUT)
        if key not in self._kernels:
            # All at once: loading one later might wait for a kernel that is spinning.
            files = ["kernels.ptx", "sim_only.ptx"] if self.simulated else ["kernels.ptx"]
            self._kernels[key] = {n: f for file in files for n, f in self._load(ptx(file))}
        return self._kernels[key][name]

    def _load(self, text):
        module = self.cuModuleLoadData(OUT, text)
        for entry in text.split(b".entry ")[1:]:
            name = entry.partition(b"(")[0]
            yield name.decode(), self.cuModuleGetFunction(OUT, module, name)

    def launch(self, kernel, *values, stream=0, grid=GRID, block=BLOCK, via="cuLaunchKernel"):
        function = self.kernel(kernel) if isinstance(kernel, str) else kernel
        self._call(via, function, grid, 1, 1, block, 1, 1, 0, stream, arguments(*values), None)

    def fill(self, pointer, size, seed, stream=0):
        self.launch("fill", pointer, size // 4, seed, stream=stream)

    def add(self, pointer, size, value, stream=0):
        """Turns the pattern of a seed into that of seed + value."""
        self.launch("add", pointer, size // 4, value, stream=stream)

    def mismatches(self, pointer, size, seed, stream=0):
        """How many words a kernel finds to differ from the pattern; waits for the stream."""
        with self._word() as result:
            self.launch("check", pointer, size // 4, seed, result, stream=stream)
            self.synchronize(stream)
            return c_uint64.from_address(result).value

    @contextlib.contextmanager
    def blocked(self, stream):
        """Keeps a kernel running in the stream, so that later work there stays queued."""
        flag = self.pinned(4)
        timeout_ns = (30 if self.simulated else 5) * 10**9
        self.launch("spin", flag, timeout_ns, stream=stream, grid=1, block=1)
        try:
            yield
        finally:
            self.set_flag(flag)

    def flag(self, address):
        """Reads a word of pinned memory that running work may write."""
        if self.simulated:
            return self.library.simLoadFlag(c_uint64(address))
        return c_uint32.from_address(address).value

    def set_flag(self, address, value=1):
        if self.simulated:
            self.status.simStoreFlag(address, value)  # Atomic, as a sanitizer wants it.
        else:
            c_uint32.from_address(address).value = value

    @contextlib.contextmanager
    def _word(self):
        # Reused, since freeing pinned memory would synchronise the context.
        spare = self._spare_words.setdefault(self.cuCtxGetId(0, OUT), [])
        try:
            word = spare.pop()
        except IndexError:
            word = self.pinned(8)
        ctypes.memset(word, 0, 8)
        yield word
        spare.append(word)

    def capture(self, stream, body, mode=abi.CAPTURE_GLOBAL):
        """The graph of what `body()` puts in the stream."""
        self.kernel("fill")
        self.cuStreamBeginCapture_v2(stream, mode)
        try:
            body()
        except BaseException:
            self.status.cuStreamEndCapture(stream, OUT)
            raise
        return self.cuStreamEndCapture(stream, OUT)

    def instantiate(self, graph):
        return self.cuGraphInstantiateWithFlags(OUT, graph, 0)

    def nodes(self, graph):
        count = c_uint64(self.cuGraphGetNodes(graph, None, OUT))
        nodes = (c_uint64 * count.value)()
        self.cuGraphGetNodes(graph, nodes, count)
        return list(nodes)

    def kernel_node(self, name, *values):
        pointers = arguments(*values)
        node = abi.KernelNode(self.kernel(name), GRID, 1, 1, BLOCK, 1, 1, 0)
        node.arguments, node.keep_alive = ctypes.addressof(pointers), pointers
        return node

    # The rest needs the simulated driver.

    def counter(self, name):
        """A field of tests/sim/model/counters.h, or the number of calls of a driver function."""
        self.library.simCounter.restype = ctypes.c_int64
        value = self.library.simCounter(name.encode())
        if value < 0 or (name.startswith("cu") and not hasattr(self.library, name)):
            raise KeyError(name)
        return value

    def reset_counters(self):
        self.library.simResetCounters()

    def fail(self, function, status, nth=1, times=1):
        """From its nth call from now, `function` fails `times` times (-1: for good)."""
        getattr(self.library, function)
        self.status.simFail(function.encode(), nth, status, times)

    def tensor_map(self, pointer, size):
        """An argument for the kernel add_through_tensor_map."""
        storage = ctypes.create_string_buffer(192)
        opaque = (c_uint64 * 16).from_buffer(storage, -ctypes.addressof(storage) % 64)
        shape, box, step = c_uint64(size // 4), c_uint64(64), c_uint64(1)
        self.cuTensorMapEncodeTiled(opaque, 2, 1, pointer, shape, shape, box, step, 0, 0, 0, 0)
        return opaque

    def texture(self, pointer, size):
        """An argument for the kernel sum_texture."""
        linear, one_channel_of_u32 = 2, 1 << 32 | 3
        resource = (c_uint64 * 18)(linear, pointer, one_channel_of_u32, size)
        return self.cuTexObjectCreate(OUT, resource, (c_uint64 * 13)(), None)


def ptx(name="kernels.ptx"):
    return (_PTX / name).read_bytes()
