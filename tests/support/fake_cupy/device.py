"""Where the stand-in's arrays are: their addresses are the pool's, and their bytes are NumPy's."""

import sys

import numpy as np

from support.fake_cupy import MemoryPointer, UnownedMemory

GARBAGE = 77

# Stands for oversub's hook, and is told of `allocated(memory)`. `launch(arrays)` says whether a
# kernel runs, and `copy()` whether a copy or memset does, which the runtime splits if need be.
hook = None


def launch(*operands):
    arrays = [each for each in operands if isinstance(each, Array)]
    return hook.launch(arrays + [target for each in arrays for target in each.targets])


def values_of(operand):
    return operand.values if isinstance(operand, Array) else operand


def _of_values(name):
    return property(lambda self: getattr(self.values, name))


class Array:
    """The part of `cupy.ndarray` that launches nothing."""

    shape, strides, dtype, flags = map(_of_values, ("shape", "strides", "dtype", "flags"))
    ndim, size, itemsize, nbytes = map(_of_values, ("ndim", "size", "itemsize", "nbytes"))
    targets = ()  # The arrays whose addresses it holds.

    def __init__(self, values, data):
        self.values, self.data = values, data

    @classmethod
    def new(cls, shape, dtype=float):
        return cls.laid_out_as(np.empty(shape, dtype))

    @staticmethod
    def laid_out_as(empty):
        cupy = sys.modules["cupy"]
        if not empty.size:
            return cupy.ndarray(empty, MemoryPointer(UnownedMemory(0, 0, None, 0), 0))
        data = cupy.cuda.get_allocator()(empty.nbytes)
        hook.allocated(data.mem)
        empty.fill(GARBAGE)
        return cupy.ndarray(empty, data)

    def viewed(self, values):
        offset = self.data.ptr - self.data.mem.ptr + values.ctypes.data - self.values.ctypes.data
        return type(self)(values, MemoryPointer(self.data.mem, offset))

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.data.ptr, False), "array": self}


def asarray(a, dtype=None):
    if not isinstance(a, Array) and hasattr(a, "__cuda_array_interface__"):
        source = a.__cuda_array_interface__["array"]
        memory = UnownedMemory(source.data.ptr, source.nbytes, source, 0)
        a = type(source)(source.values, MemoryPointer(memory, 0))
    if isinstance(a, Array):
        return a if dtype is None else a.astype(dtype, copy=False)
    host = np.asarray(a, dtype)
    array = Array.laid_out_as(np.empty_like(host))
    if hook.copy():
        array.values[...] = host
    return array
