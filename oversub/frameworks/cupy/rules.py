"""Rules for CuPy's products, joins, indexing and printing."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from oversub.outofcore import elementwise, indexing, printing, products
from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import broadcast
from oversub.outofcore.tiler import Tiler


def _bind(call: Call, parameters: str) -> list[Any]:
    """The arguments in order, with None for those not given. Notes that `out` is written."""
    names = parameters.split()
    if "out" in names:
        call.writes = (names.index("out"), "out")
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    return [given.get(name) for name in names]


def _product(tiler: Tiler, a: Array, b: Array, out: Array | None) -> Any:
    shape = products.product_shape(a, b)
    if shape is None or 0 in (*shape, a.shape[-1]) or (out is not None and out.shape != shape):
        return NotImplemented
    dtype = np.promote_types(a.dtype, b.dtype)
    copies = sum(x.size for x in (a, b) if x.dtype != dtype or not (x.flags.forc and x.ndim < 3))
    arrays = [a, b] if out is None else [a, b, out]
    if not tiler.must_tile(arrays, (math.prod(shape) + copies) * dtype.itemsize):
        return NotImplemented
    out = cupy.empty(shape, dtype) if out is None else out
    products.matmul(tiler, a, b, out, dtype)
    return out


def matmul(tiler: Tiler, call: Call) -> Any:
    a, b, out = _bind(call, "a b out")
    if not isinstance(a, cupy.ndarray) or not isinstance(b, cupy.ndarray):
        return call()  # for CuPy's own error
    return _product(tiler, a, b, out)


def dot(tiler: Tiler, call: Call) -> Any:
    a, b, out = _bind(call, "a b out")
    if not isinstance(b, cupy.ndarray) or not a.ndim or not b.ndim:
        return call()  # an error, or a ufunc
    if b.ndim > 2 or (out is not None and out.dtype != np.promote_types(a.dtype, b.dtype)):
        return NotImplemented
    return _product(tiler, a, b, out)


def tensordot(tiler: Tiler, call: Call) -> Any:
    a, b, out, rows, columns, depth, shape = _bind(call, "a b out n m k ret_shape")
    fresh = rows * columns * max(a.itemsize, b.itemsize)
    if out is not None or not depth or not tiler.must_tile([a, b], fresh):
        return NotImplemented
    return (a.reshape(depth, rows).T @ b.reshape(depth, columns)).reshape(shape)


def concatenate(tiler: Tiler, call: Call) -> Any:
    sequence, axis, out, dtype, casting = _bind(call, "tup axis out dtype casting")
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


def _too_large(tiler: Tiler, table: Array, axis: int, indices: Array) -> bool:
    if indices.dtype.kind not in "iu" or not table.size:
        return False
    rows = math.prod(indexing.gathered_shape(table, axis, indices)) * table.itemsize
    return tiler.must_tile([table, indices], rows)


def _wrapped(indices: Array, length: int) -> Array:
    """CuPy's indices wrap around."""
    return indices.astype(np.int64, copy=False).reshape(-1) % length


def take(tiler: Tiler, call: Call) -> Any:
    table, indices, axis, out = _bind(call, "a indices axis out")
    if axis is None and table.flags.c_contiguous:
        table, axis = table.reshape(-1), 0
    if axis is None or not -table.ndim <= axis < table.ndim:
        return NotImplemented
    axis %= table.ndim
    indices = indices if isinstance(indices, cupy.ndarray) else cupy.asarray(indices, dtype=int)
    if not _too_large(tiler, table, axis, indices):
        return NotImplemented
    shape = indexing.gathered_shape(table, axis, indices)
    if out is not None and (out.shape, out.dtype) != (shape, table.dtype):
        return tiler.launch(call)
    flat = _wrapped(indices, table.shape[axis])
    rows = tiler.empty(indexing.gathered_shape(table, axis, flat), table)
    if flat.size:
        indexing.gather(tiler, table, axis, flat, rows)
    if out is None:
        return rows.reshape(shape)
    out[...] = rows.reshape(shape)
    return out


def _index_arrays(key: Any) -> list[int]:
    """Where an index has something other than numbers and slices."""
    items = key if isinstance(key, tuple) else (key,)
    return [n for n, item in enumerate(items) if isinstance(item, list | np.ndarray | cupy.ndarray)]


def get_item(tiler: Tiler, call: Call) -> Any:
    """Only the kernels that it launches know which part of the array is used."""
    call.name = "indexing"
    return tiler.launch(call, []) if _index_arrays(call.args[1]) else call()


def set_item(tiler: Tiler, call: Call) -> Any:
    call.name = "assignment"
    table, key, value = call.args
    places = _index_arrays(key)
    if not places:
        return call()
    items = key if isinstance(key, tuple) else (key,)
    axis = places[0]
    alone = len(places) == 1 and all(
        isinstance(item, slice) for item in items[:axis] + items[axis + 1 :]
    )
    if not alone or len(items) > table.ndim:
        return tiler.launch(call, [])
    table, indices = (
        table[(*items[:axis], slice(None), *items[axis + 1 :])],
        cupy.asarray(items[axis]),
    )
    is_array = isinstance(value, cupy.ndarray)

    if indices.dtype == bool:
        is_number = not value.ndim if is_array else np.isscalar(value)
        if is_number and indices.shape == table.shape and tiler.must_tile([table], 9 * table.size):
            return cupy.copyto(table, cupy.asarray(value, table.dtype), where=indices)
    elif _too_large(tiler, table, axis, indices):
        values, shape = cupy.asarray(value), indexing.gathered_shape(table, axis, indices)
        if broadcast([values.shape, shape]) == shape:
            if not indices.size:
                return None
            flat = _wrapped(indices, table.shape[axis])
            rows = cupy.broadcast_to(values, shape).reshape(
                indexing.gathered_shape(table, axis, flat)
            )

            def put(part: Array, local: Array, part_rows: Array) -> None:
                part[(*[slice(None)] * axis, local)] = part_rows

            return indexing.scatter(tiler, table, axis, flat, rows, put)
    return tiler.launch(call, [])


def text(tiler: Tiler, call: Call) -> Any:
    array, *specification = call.args
    if not any(specification):
        summary = printing.summary(array, cupy.asnumpy, as_repr=call.name == "__repr__")
        if summary is not None:
            return summary
    return call()


def reorder_in_place(tiler: Tiler, call: Call) -> Any:
    """Must not be stopped half-way, so Thrust's second buffer is counted beforehand."""
    array, *_, axis = _bind(call, "a axis" if call.name == "sort" else "a kth axis")
    workspace = array.nbytes
    if array.ndim > 1 and axis in (None, -1, array.ndim - 1):
        # Rows are sorted a few million elements at a time, each with a key.
        workspace = min(workspace, max(2**22, array.shape[-1]) * (16 + array.itemsize))
    return tiler.run_whole(replace(call, writes=(0,)), workspace)


def scan(tiler: Tiler, call: Call) -> Any:
    _bind(call, "a axis op dtype out")
    return tiler.run_whole(replace(call, name="a cumulative sum or product"))
