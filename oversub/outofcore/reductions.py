"""Reductions. All results keep the reduced axes, with length one.

Each tile's result has a place of its own in an array of partial results, which is then reduced in
its turn. So the answer does not depend on the order that the tiles ran in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from oversub.outofcore import planner
from oversub.outofcore.call import Array
from oversub.outofcore.layout import Box, Shape
from oversub.outofcore.tiler import Tiler

Axes = tuple[int, ...]
Reduce = Callable[[Array], Array]


def normalized_axes(axis: int | Sequence[int] | None, ndim: int) -> Axes | None:
    """None if they are out of range or repeated."""
    if axis is None:
        return tuple(range(ndim))
    given = list(axis) if isinstance(axis, Sequence) else [axis]
    axes = {int(a) % ndim for a in given if -ndim <= a < ndim}
    return tuple(sorted(axes)) if len(axes) == len(given) else None


def reduced_shape(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    return tuple(1 if a in axes else n for a, n in enumerate(shape) if keepdims or a not in axes)


def fold(tiler: Tiler, x: Array, axes: Axes, first: Reduce, then: Reduce, scratch: int) -> Array:
    """Reduces each tile with `first`, and their results with `then`."""
    (partials,) = _partials(tiler, x, axes, lambda tile, _: [first(tile)], scratch)
    return partials if all(partials.shape[axis] == 1 for axis in axes) else then(partials)


def total(tiler: Tiler, x: Array, axes: Axes, dtype: Any, skip_nan: bool = False) -> Array:
    """The sum, in the widened form of `dtype`."""
    xp, options = tiler.xp, {"axis": axes, "keepdims": True, "dtype": tiler.widened(dtype)}
    first = xp.nansum if skip_nan else xp.sum
    scratch = 0 if x.dtype == options["dtype"] else 16
    return fold(
        tiler, x, axes, lambda t: first(t, **options), lambda p: xp.sum(p, **options), scratch
    )


def mean(tiler: Tiler, x: Array, axes: Axes, dtype: Any) -> Array:
    result = total(tiler, x, axes, dtype)
    result /= math.prod(x.shape[axis] for axis in axes)
    return result


def extreme(tiler: Tiler, x: Array, axes: Axes, function: Callable[..., Array]) -> Array:
    """For a NumPy-like `function` that gives the same when applied to its own results."""

    def reduce(part: Array) -> Array:
        return function(part, axis=axes, keepdims=True)

    return fold(tiler, x, axes, reduce, reduce, scratch=1)


def variance(tiler: Tiler, x: Array, axes: Axes, dtype: Any, ddof: float) -> tuple[Array, Array]:
    """The variance and the mean, from one pass over `x` as `dtype`.

    Tiles are centred on their own means, since a sum of plain squares loses small variances.
    """
    xp = tiler.xp

    def add_up(values: Array) -> Array:
        return xp.sum(values, axis=axes, keepdims=True)

    def moments(tile: Array, _: Box) -> list[Array]:
        values = tiler.cast(tile, tiler.widened(dtype))
        count = math.prod(tile.shape[axis] for axis in axes)
        centre = add_up(values) / count
        squares = add_up(abs(values - centre) ** 2)
        return [centre, squares, xp.full_like(squares, count)]

    centres, squares, counts = _partials(tiler, x, axes, moments, scratch=32)
    count = math.prod(x.shape[axis] for axis in axes)
    centre = add_up(centres * counts) / count
    spread = add_up(squares + counts * abs(centres - centre) ** 2)
    return spread / max(count - ddof, 0), centre


def arg_extreme(tiler: Tiler, x: Array, axis: int | None, largest: bool) -> tuple[Array, Array]:
    """The extreme value and its first index. NaN counts as the extreme."""
    xp = tiler.xp
    pick, locate = (xp.amax, xp.argmax) if largest else (xp.amin, xp.argmin)
    axes = tuple(range(x.ndim)) if axis is None else (axis,)

    def best(tile: Array, box: Box) -> list[Array]:
        value = pick(tile, axis=axes, keepdims=True)
        within = tiler.cast(locate(tile, axis=axis), xp.int64).reshape(value.shape)
        index, weight = 0, 1
        for a in reversed(axes):
            index = index + (within % tile.shape[a] + box[a].start) * weight
            within = within // tile.shape[a]
            weight *= x.shape[a]
        return [value, index]

    values, indices = _partials(tiler, x, axes, best, scratch=x.itemsize)
    value = pick(values, axis=axes, keepdims=True)
    candidates = xp.where((values == value) | (values != values), indices, math.prod(x.shape))
    return value, xp.amin(candidates, axis=axes, keepdims=True)


def _partials(
    tiler: Tiler, x: Array, axes: Axes, reduce: Callable[[Array, Box], list[Array]], scratch: int
) -> list[Array]:
    shape: Shape = tuple(x.shape)
    # With two elements or more along each reduced axis, the partial results are fewer than `x`.
    least = tuple(2 if axis in axes else 1 for axis in range(x.ndim))
    per_result = -(-16 // math.prod(shape[axis] for axis in axes))
    extents = tiler.plan(shape, [x], scratch + per_result, least)
    grid = planner.grid_shape(shape, extents)
    partial_shape = tuple(grid[a] if a in axes else shape[a] for a in range(x.ndim))
    partials: list[Array] = []
    for box in tiler.tiles(shape, extents, [x]):
        results = reduce(x[box], box)
        partials = partials or [tiler.empty(partial_shape, result) for result in results]
        cells = [cut.start // extent for cut, extent in zip(box, extents, strict=True)]
        place = tuple(slice(i, i + 1) if a in axes else box[a] for a, i in enumerate(cells))
        for partial, result in zip(partials, results, strict=True):
            partial[place] = result
    return partials
