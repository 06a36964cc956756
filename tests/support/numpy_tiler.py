"""Runs the algorithms on NumPy's arrays."""

import numpy as np

from oversub.outofcore.layout import View
from oversub.outofcore.tiler import Tiler


class NumpyTiler(Tiler):
    xp = np
    array_type = np.ndarray

    def view(self, array):
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        block = self.block_of((base.ctypes.data, base.nbytes), borrowed=False)
        return View(array.ctypes.data, array.shape, array.strides, array.itemsize, *block)

    def empty(self, shape, like, keep_order=False):
        return np.full_like(like, 77, order="K" if keep_order else "C", shape=shape)

    def cast(self, array, dtype):
        return np.asarray(array, dtype)

    def widened(self, dtype):
        return np.dtype(np.float32) if dtype == np.float16 else dtype

    def positions(self, mask):
        return np.flatnonzero(mask)

    def out_of_memory(self, need, message):
        return MemoryError(message)
