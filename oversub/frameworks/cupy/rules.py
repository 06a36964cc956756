"""Rules for CuPy's products, joins and printing."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from oversub.frameworks.cupy.arguments import bind
from oversub.outofcore import elementwise, printing, products
from oversub.outofcore.call import Array, Call
from oversub.outofcore.tiler import Tiler


def _product(tiler: Tiler, a: Array, b: Array, out: Array | None) -> Any:
    shape = products.product_shape(a, b)
    if shape is None or 0 in (*shape, a.shape[-1]) or (out is not None and out.shape != shape):
        return NotImplemented
    dtype = np.promote_types(a.dtype, b.dtype)
    copies = sum(x.size for x in (a, b) if x.dtype != dtype or not (x.flags.forc and x.ndim < 3))
    arrays = [a, b] if out is None else [a, b, out]
    if not products.must_tile(tiler, a, b, arrays, (math.prod(shape) + copies) * dtype.itemsize):
        return NotImplemented
    out = cupy.empty(shape, dtype) if out is None else out
    products.matmul(tiler, a, b, out, dtype)
    return out


def matmul(tiler: Tiler, call: Call) -> Any:
    a, b, out = bind(call, "a b out")
    if not isinstance(a, cupy.ndarray) or not isinstance(b, cupy.ndarray):
        return call()  # for CuPy's own error
    return _product(tiler, a, b, out)


def dot(tiler: Tiler, call: Call) -> Any:
    a, b, out = bind(call, "a b out")
    if not isinstance(b, cupy.ndarray) or not a.ndim or not b.ndim:
        return call()  # an error, or a ufunc
    if b.ndim > 2 or (out is not None and out.dtype != np.promote_types(a.dtype, b.dtype)):
        return NotImplemented
    return _product(tiler, a, b, out)


def tensordot(tiler: Tiler, call: Call) -> Any:
    a, b, out, rows, columns, depth, shape = bind(call, "a b out n m k ret_shape")
    fresh = rows * columns * max(a.itemsize, b.itemsize)
    if out is not None or not depth:
        return NotImplemented
    if not tiler.must_tile([a, b], fresh) and not tiler.exceeds_device([a, b], fresh):
        return NotImplemented
    return (a.reshape(depth, rows).T @ b.reshape(depth, columns)).reshape(shape)


def concatenate(tiler: Tiler, call: Call) -> Any:
    sequence, axis, out, dtype, casting = bind(call, "tup axis out dtype casting")
    parts = list(sequence)
    call.args = (parts, *call.args[1:])
    if not all(isinstance(part, cupy.ndarray) for part in parts):
        return tiler.launch(call)
    shape = elementwise.concatenated_shape(parts, axis)
    if shape is None or (out is not None and (out.shape != shape or dtype is not None)):
        return tiler.launch(call)  # for CuPy's own error
    # The kernel that joins many small parts hides them, and `out` may share their allocation.
    into_large = out is not None and tiler.is_large(out)
    if not into_large and not tiler.must_tile(parts, math.prod(shape) * 16):
        return NotImplemented
    corners = [tiler.corner(part) for part in parts]
    dtype = dtype if out is None else out.dtype
    sample = tiler.launch(
        replace(call, args=(corners, axis, None, dtype, casting or "same_kind"), kwargs={})
    )
    out = tiler.empty(shape, sample) if out is None else out
    elementwise.concatenate(tiler, parts, axis % len(shape), out)
    return out


def text(tiler: Tiler, call: Call) -> Any:
    array, *specification = call.args
    if not any(specification):
        summary = printing.summary(array, cupy.asnumpy, as_repr=call.name == "__repr__")
        if summary is not None:
            return summary
    return call()
