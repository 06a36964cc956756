"""The rule for CuPy's cumulative sums and products."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from oversub.frameworks.cupy.arguments import bind
from oversub.outofcore import scans
from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import axis_index
from oversub.outofcore.tiler import Tiler


def allocating_first(scan_core: Callable[..., Array], large: int) -> Callable[..., Array]:
    """Lets the gate of the scan see a result that takes the data past the budgets.

    CuPy allocates it in `astype`, whose own gate would take the refusal and let the scan run whole.
    """

    @functools.wraps(scan_core)
    def wrapper(a: Array, axis: Any, op: int, dtype: Any = None, out: Array = None) -> Array:
        if out is None and isinstance(a, cupy.ndarray) and 16 * a.size >= large:
            cupy.empty(a.size, _result_type(a, dtype))  # The pool keeps it for `astype`.
        return scan_core(a, axis, op, dtype, out)

    return wrapper


def scan(tiler: Tiler, call: Call) -> Any:
    x, axis, op, dtype, out = bind(call, "a axis op dtype out")
    call.name, combine = ("cumprod", cupy.multiply) if op else ("cumsum", cupy.add)
    if not isinstance(x, cupy.ndarray) or not x.size:
        return NotImplemented
    dtype = _result_type(x, dtype) if out is None else out.dtype
    if not tiler.must_tile(call.arrays(cupy.ndarray), 2 * dtype.itemsize * x.size):
        return NotImplemented
    index = 0 if axis is None else axis_index(axis, x.ndim)
    if index is None:
        return tiler.launch(call)  # for CuPy's own error
    if out is not None and (out.shape != x.shape or (axis is None and x.ndim > 1)):
        return NotImplemented

    def accumulate(tile: Array, axis: int, dtype: Any) -> Array:
        # CUB takes a vector only if it is given no axis.
        arguments = (tile, axis if tile.ndim > 1 else None, op, dtype)
        return tiler.run_whole(replace(call, args=arguments, kwargs={}))

    x = x.reshape(-1) if axis is None else x
    out = cupy.empty(x.shape, dtype) if out is None else out
    scans.scan(tiler, x, index, out, accumulate, combine)
    return out


def _result_type(x: Array, dtype: Any) -> Any:
    widened = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    return np.dtype(widened if dtype is None else dtype)
