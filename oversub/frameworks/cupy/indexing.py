"""Rules for CuPy's indexing.

CuPy reduces every index by integer arrays, and `take`, `put` and `ufunc.at`, to a few kernels with
one flat index. Those kernels are tiled. Masks are caught earlier, before CuPy scans them whole.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from oversub.frameworks.cupy.arguments import bind
from oversub.outofcore import indexing, masks
from oversub.outofcore.call import Array, Call
from oversub.outofcore.elementwise import apart
from oversub.outofcore.layout import Shape
from oversub.outofcore.tiler import Tiler

_BYTES_PER_MASKED = 9  # CuPy broadcasts a mask to its array, and keeps a running count.


# Methods


def get_item(tiler: Tiler, call: Call) -> Any:
    call.name = "indexing"
    table, key = call.args
    if _is_large_mask(tiler, table, key) and key.shape == table.shape:
        return masks.select(tiler, table, cupy.asarray(key))
    return with_index(tiler, call)


def set_item(tiler: Tiler, call: Call) -> Any:
    call.name = "assignment"
    table, key, value = call.args
    if _is_large_mask(tiler, table, key) and key.shape == table.shape:
        values = cupy.asarray(value, table.dtype)
        if not values.ndim:
            return cupy.copyto(table, values, where=cupy.asarray(key))
        if values.ndim == 1:
            return masks.assign(tiler, table, cupy.asarray(key), values)
    return with_index(tiler, call)


def with_index(tiler: Tiler, call: Call) -> Any:
    """For a method whose first argument is an index. Only its kernels know what they use."""
    table, key, *rest = call.args
    items = key if isinstance(key, tuple) else (key,)
    if not any(isinstance(item, list | tuple | np.ndarray | cupy.ndarray) for item in items):
        return call()
    items = tuple(np.asarray(item) if _is_list_of_booleans(item) else item for item in items)
    if any(_is_large_mask(tiler, table, item) for item in items) and _masks_fit(table, items):
        parts = (cupy.asarray(item).nonzero() if _is_mask(item) else [item] for item in items)
        call.args = (table, tuple(index for part in parts for index in part), *rest)
    return tiler.launch(call, [])


def compress(tiler: Tiler, call: Call) -> Any:
    table, condition, axis, out = bind(call, "a condition axis out")
    if not isinstance(condition, cupy.ndarray):
        return tiler.launch(call, [])
    return table.take(condition.nonzero()[0], axis, out)


def argwhere(tiler: Tiler, call: Call) -> Any:
    (x,) = call.args
    if not x.size or not x.ndim or not tiler.must_tile([x], (5 + 8 * x.ndim) * x.size):
        return NotImplemented
    return masks.nonzero(tiler, x)


def nonzero(tiler: Tiler, call: Call) -> Any:
    rows = argwhere(tiler, call)
    return rows if rows is NotImplemented else tuple(rows[:, n] for n in range(rows.shape[1]))


def _is_list_of_booleans(item: Any) -> bool:
    return isinstance(item, list) and {type(each) for each in item} in ({bool}, {np.bool_})


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray | cupy.ndarray) and item.dtype == bool


def _is_large_mask(tiler: Tiler, table: Array, item: Any) -> bool:
    if not _is_mask(item) or not table.size:
        return False
    return tiler.must_tile([table], (_BYTES_PER_MASKED + table.itemsize) * table.size)


def _masks_fit(table: Array, items: tuple[Any, ...]) -> bool:
    """Whether each has the shape of the axes that it indexes. If not, CuPy has an error for it."""
    widths = [item.ndim if _is_mask(item) else item is not None for item in items]
    axis = 0
    for item, width in zip(items, widths, strict=True):
        if _is_mask(item) and (not width or item.shape != table.shape[axis : axis + width]):
            return False
        axis += width + (table.ndim - sum(widths) if item is Ellipsis else 0)
    return True


# Kernels. They see an array as `before` x `length` x `after` elements, and indices wrap around.


def take_kernel(tiler: Tiler, call: Call) -> Any:
    _, table, indices, before, count, after, length, out = call.args
    indices = cupy.asarray(indices)
    if (
        not out.size
        or indices.dtype.kind not in "biu"
        or not tiler.must_tile(call.arrays(cupy.ndarray))
    ):
        return tiler.launch(call)
    lead, trail = _outer_axes(out.shape, before, after)
    table = apart(tiler, table, out).reshape((*lead, length, *trail))
    with indexing.reshaped_for_writing(tiler, out, (*lead, count, *trail)) as rows:
        indexing.gather(tiler, table, len(lead), _wrapped(indices, length), rows)
    return out


def scatter_kernel(tiler: Tiler, call: Call) -> Any:
    kernel, values, indices, count, after, length, table = call.args
    if not values.size or not table.size or not tiler.must_tile(call.arrays(cupy.ndarray)):
        return tiler.launch(call)
    lead, trail = _outer_axes(values.shape, table.size // (length * after), after)
    axis = len(lead)
    flat = _wrapped(indices[(*[0] * axis, ..., *[0] * len(trail))], length)

    def put(part: Array, local: Array, rows: Array) -> None:
        spread = cupy.broadcast_to(local.reshape(-1, *[1] * len(trail)), rows.shape)
        sizes = local.size, math.prod(part.shape[axis + 1 :]), part.shape[axis]
        tiler.run_whole(replace(call, args=(kernel, rows, spread, *sizes, part)))

    with indexing.reshaped_for_writing(tiler, table, (*lead, length, *trail)) as target:
        indexing.scatter(tiler, target, axis, flat, values.reshape((*lead, count, *trail)), put)
    return table


def put_kernel(tiler: Tiler, call: Call) -> Any:
    _, indices, values, _, length, table, *failed = call.args
    if not indices.size or not length or not tiler.must_tile(call.arrays(cupy.ndarray)):
        return tiler.launch(call)
    indices, values = indices.astype(np.int64, copy=False), values.reshape(-1)
    if failed and not -length <= int(indices.min()) <= int(indices.max()) < length:
        return failed[0].fill(True)
    if call.name == "cupy_put_clip":
        indices = cupy.minimum(cupy.maximum(indices, 0), length - 1)
    if 1 < values.size < indices.size:
        values = values.take(cupy.arange(indices.size))  # They repeat.
    with indexing.reshaped_for_writing(tiler, table, (length,)) as flat:
        flat[indices] = values[: indices.size]
    return None


def _wrapped(indices: Array, length: int) -> Array:
    return indices.astype(np.int64, copy=False).reshape(-1) % length


def _outer_axes(shape: Shape, before: int, after: int) -> tuple[Shape, Shape]:
    """The first axes, with `before` elements, and the last. Merging them might take a copy."""
    start = next(n for n in range(len(shape) + 1) if math.prod(shape[:n]) == before)
    stop = next(n for n in range(len(shape), -1, -1) if math.prod(shape[n:]) == after)
    return shape[:start], shape[stop:]
