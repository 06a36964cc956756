"""Counts of values. The arrays must not be empty."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from oversub.outofcore import indexing
from oversub.outofcore.call import Array
from oversub.outofcore.layout import Shape
from oversub.outofcore.tiler import Tiler

_BYTES_PER_SAMPLE = 24  # a contiguous copy, converted for the bins, and that of its weight


def add_up(tiler: Tiler, arrays: Sequence[Array], count: Callable[..., Array]) -> Array:
    """The sum of `count(*tiles)`, for arrays of one shape. It must use the same bins for all."""
    shape: Shape = tuple(arrays[0].shape)
    total = None
    for box in tiler.tiles(shape, tiler.plan(shape, arrays, _BYTES_PER_SAMPLE), arrays):
        counts = count(*(array[box] for array in arrays))
        total = counts if total is None else total + counts
    return total


def bincount(tiler: Tiler, x: Array, weights: Array | None, bins: int) -> Array:
    """For a vector `x` of integers from 0 to below `bins`."""
    arrays = [x] if weights is None else [x, weights]
    if 8 * bins <= tiler.tile_size():
        return add_up(tiler, arrays, lambda *tiles: tiler.xp.bincount(*tiles, minlength=bins))

    def add(part: Array, local: Array, values: Array) -> None:
        part += tiler.xp.bincount(local, None if weights is None else values)

    out = tiler.empty((bins,), tiler.xp.bincount(x[:1] * 0, *(w[:1] for w in arrays[1:])))
    out[...] = 0
    indexing.scatter(tiler, out, 0, tiler.cast(x, tiler.xp.int64), arrays[-1], add)
    return out
