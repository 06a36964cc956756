"""Rules for CuPy's sorts, and for `unique`. A partition that has to be tiled is a full sort."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cupy
import numpy as np

from oversub.frameworks.cupy.arguments import bind, by_name
from oversub.outofcore import sorting
from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import axis_index
from oversub.outofcore.tiler import Tiler
from oversub.outofcore.unique import unique as tiled_unique


def sort(tiler: Tiler, call: Call) -> Any:
    """Must not be stopped half-way, so Thrust's second buffer is counted beforehand."""
    x, axis, option = _arguments(call)
    index = axis_index(axis, x.ndim)
    workspace = x.nbytes
    if index is not None and x.ndim > 1:
        # Rows are made contiguous, and sorted a few million elements at a time, each with a key.
        keyed = min(x.size, max(2**22, x.shape[index])) * (16 + x.itemsize)
        workspace = keyed + (0 if index == x.ndim - 1 else x.nbytes)
    if not x.size or not _is_too_large(tiler, x, workspace):
        return tiler.run_whole(replace(call, writes=(0,)), workspace)
    if index is None or not x.flags.c_contiguous or not _is_valid(call, option, x.shape[index]):
        return tiler.launch(call)  # for CuPy's own error
    return sorting.sort(tiler, x, index, x)


def argsort(tiler: Tiler, call: Call) -> Any:
    x, axis, option = _arguments(call)
    if (
        not x.size
        or not x.ndim
        or not _is_too_large(tiler, x, sorting.bytes_per_element(x) * x.size)
    ):
        return NotImplemented
    if axis is None:
        x, axis = x.reshape(-1), 0
    index = axis_index(axis, x.ndim)
    if index is None or not _is_valid(call, option, x.shape[index]):
        return tiler.launch(call)  # for CuPy's own error
    order = cupy.empty(x.shape, np.int64)
    sorting.sort(tiler, x, index, None, order)
    return order


def lexsort(tiler: Tiler, call: Call) -> Any:
    (keys,) = bind(call, "keys")
    if not isinstance(keys, cupy.ndarray) or keys.ndim != 2 or not keys.size:
        return NotImplemented
    if not tiler.must_tile([keys], keys.nbytes + 16 * keys.shape[1]):
        return NotImplemented
    order = keys[0].argsort()
    for row in range(1, keys.shape[0]):
        order = order[keys[row][order].argsort()]
    return order


def unique(tiler: Tiler, call: Call) -> Any:
    call.name = "unique"
    given = by_name(call)
    x = cupy.asarray(given["ar"])
    if not x.size or not tiler.must_tile([x], sorting.bytes_per_element(x) * x.size):
        return NotImplemented
    wanted = (given[f"return_{name}"] for name in ("index", "inverse", "counts"))
    results = tiled_unique(tiler, x, *wanted, equal_nan=given["equal_nan"])  # type: ignore[misc]
    found = tuple(result for result in results if result is not None)
    return found if len(found) > 1 else results.values


def _is_too_large(tiler: Tiler, x: Array, fresh: int) -> bool:
    return tiler.must_tile([x], fresh) or tiler.exceeds_device([x], fresh)


def _arguments(call: Call) -> tuple[Array, Any, Any]:
    """The array, the axis, and the `kth` of a partition or the `kind` of a sort."""
    if call.name.endswith("partition"):
        x, option, axis = bind(call, "a kth axis", axis=-1)
    else:
        x, axis, option = bind(call, "a axis kind", axis=-1)
    return x, axis, option


def _is_valid(call: Call, option: Any, length: int) -> bool:
    if not call.name.endswith("partition"):
        return option in (None, "stable")
    return all(-length <= k < length for k in ([option] if isinstance(option, int) else option))
