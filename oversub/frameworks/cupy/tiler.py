"""CuPy's arrays, as the algorithms need them."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np

from oversub.outofcore.call import Array
from oversub.outofcore.layout import Shape, View
from oversub.outofcore.tiler import Tiler


class CupyTiler(Tiler):
    xp = cupy
    array_type = cupy.ndarray

    def view(self, array: Array) -> View:
        data = array.data
        borrowed = not isinstance(data.mem, cupy.cuda.memory.PooledMemory)
        block, divisible = self.block_of((data.mem.ptr, data.mem.size), borrowed)
        return View(data.ptr, array.shape, array.strides, array.itemsize, block, divisible)

    def empty(self, shape: Shape, like: Array, keep_order: bool = False) -> Array:
        return cupy.empty_like(like, order="K" if keep_order else "C", shape=shape)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype, copy=False)

    def widened(self, dtype: Any) -> Any:
        return np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype

    def positions(self, mask: Array) -> Array:
        return mask.nonzero()[0]

    def argsort(self, array: Array) -> Array:
        return array.argsort()

    def arange(self, length: int, like: Array) -> Array:
        return cupy.arange(length, dtype=np.int64)

    def upload(self, numbers: list[int], like: Array) -> Array:
        return cupy.asarray(numbers, np.int64)

    def out_of_memory(self, need: int, message: str) -> Exception:
        error: Exception = cupy.cuda.memory.OutOfMemoryError(need, -1)
        error.args = (message,)
        return error
