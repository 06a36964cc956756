"""Cuts an operation along the dimensions in which it is independent, such as batch, head or row.

A front end names those dimensions, and says which axes of each operand and result follow them. The
operation's own kernel then runs on one tile after another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oversub.outofcore import planner
from oversub.outofcore.call import Array
from oversub.outofcore.layout import Box, Range, Shape, View
from oversub.outofcore.tiler import Tiler

Tile = Mapping[str, slice]  # a stretch of each dimension
# The stretch of an axis that goes with a stretch of its dimension: with a halo, say, or reversed.
Span = Callable[[slice], slice]

# Of `Tiler.tile_size()`. Leaves room on the GPU for the next tile to arrive and the last to leave.
_TILE_SIZES = 3


class Axis(NamedTuple):
    dimension: str
    span: Span = lambda cut: cut


# For an array's leading axes. An axis that is None, or past the end, is never cut.
Axes = Sequence[Axis | None]


class Operand(NamedTuple):
    array: Array
    axes: Axes
    written: bool = False
    # The work is too quick to hide paging behind, so even dense parts are loaded where they lie.
    quick: bool = False


class Result(NamedTuple):
    """Tiles that differ only in dimensions that a result lacks give the same, or terms of a sum."""

    axes: Axes
    summed: bool = False
    out: Array | None = None  # by default it is allocated, in the layout of the first tile's


@dataclass(frozen=True)
class Operation:
    lengths: Mapping[str, int]  # of the independent dimensions
    operands: Sequence[Operand]
    results: Sequence[Result]
    # Given a tile and each operand's part, returns each result's part: None or an empty vector for
    # one that was not asked for. The part of a dense operand is dense too, in the same order.
    compute: Callable[[Tile, list[Array]], Sequence[Any]]
    allocated: int  # bytes that it would allocate if run whole, for its results and its workspace


def scaled(factor: int) -> Span:
    """For an axis with several elements to each index, like the channels of a group."""
    return lambda cut: slice(cut.start * factor, cut.stop * factor)


def run_in_tiles(tiler: Tiler, operation: Operation) -> list[Any] | None:
    """The results. None if no tile is small enough, and then nothing has been changed."""
    plan = _Planner(tiler, operation).plan()
    if plan is None:
        return None

    def copy(view: Array) -> Array:
        if not plan.compact:
            return tiler.copy(view)
        return tiler.load(tiler.empty(tuple(view.shape), view, keep_order=True), view)

    results = [_Assembly(tiler, result, plan) for result in operation.results]
    for tile in _tiles(tiler, operation, plan):
        views = [_part(operand.array, operand.axes, tile) for operand in operation.operands]
        parts = [
            copy(view) if _is_copied(tiler, operand, tile, plan.compact) else view
            for operand, view in zip(operation.operands, views, strict=True)
        ]
        for result, value in zip(results, operation.compute(tile, parts), strict=True):
            result.put(tile, value)
        for operand, view, part in zip(operation.operands, views, parts, strict=True):
            if operand.written and part is not view:
                _write(tiler, view, part, plan.compact)
    return [result.finished() for result in results]


class _Plan(NamedTuple):
    cuts: dict[str, list[slice]]  # of each dimension
    compact: bool  # whether parts are loaded and stored where they lie, rather than paged in


class _Planner:
    def __init__(self, tiler: Tiler, operation: Operation) -> None:
        self._tiler = tiler
        self._operation = operation
        self._shape = tuple(operation.lengths.values())
        self._views = [(o, view) for o in operation.operands if (view := tiler.view(o.array))]

    def plan(self) -> _Plan | None:
        tiler, shape = self._tiler, self._shape
        if math.prod(shape) < 2:
            return None
        least = (1,) * len(shape)
        # Small arrays cost their whole allocations, whatever the tile.
        small = [operand.array for operand, view in self._views if not view.divisible]
        room = tiler.pager.capacity() - tiler.need(small)
        in_place, copied = self._cost(least, compact=False), self._cost(least, compact=True)
        usual, is_in_memory = _TILE_SIZES * tiler.tile_size(), self._is_in_memory()
        compact = in_place > max(usual if is_in_memory else room // 4, 2 * copied)
        compact |= in_place > room * 3 // 4
        compact |= is_in_memory and any(operand.quick for operand in self._operation.operands)
        smallest = copied if compact else in_place
        if smallest > room * 3 // 4:
            return None
        # A compact tile touches all of its arrays. If that means the disk, there must be few tiles.
        wanted = room if compact and not is_in_memory else max(usual, smallest * 3 // 2)
        # Beside a large operand that is never cut, there must still be room for many elements.
        most = max(room // 2, smallest + room // 8)
        extents = planner.tile_extents(
            shape, lambda e: self._cost(e, compact), min(wanted, most), least, self._strides()
        )
        cuts = {
            name: [cut for (cut,) in planner.boxes((length,), (extent,))]
            for (name, length), extent in zip(self._operation.lengths.items(), extents, strict=True)
        }
        return _Plan(cuts, compact)

    def _is_in_memory(self) -> bool:
        operation = self._operation
        outs = [result.out for result in operation.results if result.out is not None]
        fresh = operation.allocated if len(outs) < len(operation.results) else 0
        return not self._tiler.must_tile([*(o.array for o in operation.operands), *outs], fresh)

    def _cost(self, extents: Shape, compact: bool) -> int:
        # One from the middle, which has a halo on both sides.
        starts = [
            (n - 1) // extent // 2 * extent for n, extent in zip(self._shape, extents, strict=True)
        ]
        tile = {
            name: slice(start, start + extent)
            for name, start, extent in zip(self._operation.lengths, starts, extents, strict=True)
        }
        ranges: list[Range] = []
        copies = 0
        for operand, view in self._views:
            part = view.part(_box(view.shape, operand.axes, tile))
            copied = _is_copied(self._tiler, operand, tile, compact)
            copies += _size(part) if copied else 0
            if view.divisible and not (compact and copied):
                ranges += part.ranges(self._tiler.pager.granule)
        allocated = self._operation.allocated * math.prod(extents) // math.prod(self._shape)
        return self._tiler.pager.footprint(ranges) + copies + allocated

    def _strides(self) -> Shape:
        strides = dict.fromkeys(self._operation.lengths, 0)
        for operand, view in self._views:
            for axis, stride in zip(operand.axes, view.strides, strict=False):
                if axis and axis.dimension in strides:
                    strides[axis.dimension] = max(strides[axis.dimension], abs(stride))
        return tuple(strides.values())


class _Assembly:
    """Puts one result together from its parts."""

    def __init__(self, tiler: Tiler, result: Result, plan: _Plan) -> None:
        self._tiler = tiler
        self._result = result
        self._compact = plan.compact
        self._whole = {name: slice(0, cuts[-1].stop) for name, cuts in plan.cuts.items()}
        axes = [axis for axis in result.axes if axis and axis.dimension in plan.cuts]
        lacking = plan.cuts.keys() - {axis.dimension for axis in axes}
        self._widens = result.summed and any(len(plan.cuts[name]) > 1 for name in lacking)
        # Halos overlap, and strides leave gaps.
        self._adds = self._widens or (
            result.summed
            and any(
                axis.span(first).stop != axis.span(second).start
                for axis in axes
                for first, second in itertools.pairwise(plan.cuts[axis.dimension])
            )
        )
        self._value: Any = None
        self._dtype: Any = None

    def put(self, tile: Tile, part: Any) -> None:
        axes, summed, out = self._result
        if part is None or not (axes or summed or out is not None) or part.shape == (0,):
            self._value = part
            return
        if self._dtype is None:
            self._dtype, self._value = part.dtype, self._allocate(part)
        target = _part(self._value, axes, tile)
        if target.shape != part.shape:
            raise AssertionError(f"oversub: a tile gave {part.shape} in place of {target.shape}")
        if self._adds:
            target += part
        else:
            _write(self._tiler, target, part, self._compact)

    def finished(self) -> Any:
        out = self._result.out
        if self._dtype is None or not self._widens:
            return self._value
        if out is None:
            return self._tiler.cast(self._value, self._dtype)
        out[...] = self._value
        return out

    def _allocate(self, part: Array) -> Array:
        tiler, value = self._tiler, self._result.out
        if value is None or self._widens:
            shape = tuple(cut.stop for cut in _box(part.shape, self._result.axes, self._whole))
            like = tiler.cast(part, tiler.widened(part.dtype)) if self._widens else part
            value = tiler.empty(shape, like, keep_order=True)
        if self._adds:
            value[...] = 0
        return value


def _tiles(tiler: Tiler, operation: Operation, plan: _Plan) -> Iterator[Tile]:
    def parts(tile: Tile) -> list[Array]:
        return [
            part
            for operand in operation.operands
            for part in [_part(operand.array, operand.axes, tile)]
            if not (plan.compact and _is_copied(tiler, operand, tile, True))
            or tiler.is_spilled(part)
        ]

    boxes = itertools.product(*plan.cuts.values())
    tiles: list[Tile] = [dict(zip(plan.cuts, box, strict=True)) for box in boxes]
    # The order would show in the rounding of a sum, and the first tile decides the results' layout.
    is_summed = any(result.summed for result in operation.results)
    return tiler.steps(tiles, parts, in_order=None if is_summed else 1)


def _write(tiler: Tiler, target: Array, part: Array, compact: bool) -> None:
    if compact:
        tiler.store(target, part)
    else:
        target[...] = part


def _box(shape: Shape, axes: Axes, tile: Tile) -> Box:
    return tuple(
        axis.span(tile[axis.dimension]) if axis and axis.dimension in tile else slice(0, length)
        for length, axis in zip(shape, itertools.chain(axes, itertools.repeat(None)), strict=False)
    )


def _part(array: Array, axes: Axes, tile: Tile) -> Array:
    box = _box(array.shape, axes, tile)
    return array if box == _box(array.shape, (), tile) else array[box]


def _is_copied(tiler: Tiler, operand: Operand, tile: Tile, compact: bool) -> bool:
    """Kernels take it for granted that what an earlier kernel gave them is dense."""
    view = tiler.view(operand.array)
    if view is None or 0 in view.shape:
        return False
    if compact and operand.quick and view.divisible:
        return True
    part = view.part(_box(view.shape, operand.axes, tile))
    if _is_dense(part) or _is_dense(view):
        return not _is_dense(part)
    spread = tiler.pager.footprint(part.ranges(tiler.pager.granule)) if compact else 0
    return view.divisible and spread > 2 * _size(part)


def _is_dense(view: View) -> bool:
    shape, strides = planner.coalesced(view.shape, view.strides)
    return shape == (1,) or strides == (view.itemsize,)


def _size(view: View) -> int:
    return math.prod(view.shape) * view.itemsize
