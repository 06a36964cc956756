"""Work that needs the whole of each line along some axes, such as a sort or an FFT.

`cost` is the bytes that the work takes for each element, with its operands and results.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from oversub.outofcore.call import Array
from oversub.outofcore.dimensions import Axis, Operand, Operation, Result, run_in_tiles
from oversub.outofcore.layout import Shape
from oversub.outofcore.tiler import Tiler

# Most of the cost is workspace, which is not prefetched, and longer lines mean fewer passes.
_TILES_OF_ROOM = 3
_SHORTEST = 16  # Algorithms for long lines need a few elements at once to get anywhere.
_FEWEST_LINES = 32  # in a tile of scattered ones, or each access over the bus is mostly wasted


def longest(tiler: Tiler, cost: int) -> int:
    """How many elements are worked on at once."""
    return max(_SHORTEST, _TILES_OF_ROOM * tiler.tile_size() // cost)


def is_scattered(tiler: Tiler, array: Array, axes: Sequence[int]) -> bool:
    """Whether even one line touches too many chunks for a tile, and uses little of each."""
    line = array[tuple(slice(None if a in axes else 1) for a in range(array.ndim))]
    size = math.prod(line.shape) * int(line.itemsize)
    return tiler.is_large(line) and tiler.need([line]) > 2 * max(size, tiler.tile_size())


def needs_transposing(
    tiler: Tiler, array: Array, axes: Sequence[int], cost: int, total: int
) -> bool:
    """Tiles of scattered lines can be loaded where they lie, if the `total` stays in memory."""
    is_short = _FEWEST_LINES * math.prod(array.shape[axis] for axis in axes) <= longest(tiler, cost)
    return is_scattered(tiler, array, axes) and (not is_short or tiler.must_tile([], total))


def empty_with_lines(tiler: Tiler, shape: Shape, axis: int, like: Array) -> Array:
    """An array whose lines along `axis` are contiguous."""
    swapped = list(shape)
    swapped[axis], swapped[-1] = swapped[-1], swapped[axis]
    return tiler.empty(tuple(swapped), like).swapaxes(axis, -1)


def map_batches(
    tiler: Tiler,
    x: Array,
    axes: Sequence[int],
    outs: Sequence[Array],
    cost: int,
    work: Callable[[Array], Sequence[Array]],
) -> None:
    """Writes `work(tile)` to `outs`, whose shapes differ from that of `x` only along `axes`."""
    batch = [None if axis in axes else Axis(str(axis)) for axis in range(x.ndim)]
    allocated = cost * max(math.prod(array.shape) for array in (x, *outs))
    operation = Operation(
        {axis.dimension: length for axis, length in zip(batch, x.shape, strict=True) if axis},
        [Operand(x, batch, quick=True)],
        [Result(batch, out=out) for out in outs],
        lambda _, parts: work(*parts)[: len(outs)],
        allocated,
    )
    if run_in_tiles(tiler, operation) is None:  # There is only one batch.
        for out, result in zip(outs, work(x), strict=False):
            out[...] = result


def map_lines(
    tiler: Tiler,
    x: Array,
    axis: int,
    outs: Sequence[Array],
    cost: int,
    short: Callable[[Array], Sequence[Array]],
    long: Callable[..., None],
) -> None:
    """As `map_batches`, for lines of any length and layout. `x` may be one of `outs`.

    `short(tile)` works along the last axis. Lines too long for that go to `long(line, *outs)`.
    """
    arrays = {id(array): array.swapaxes(axis, -1) for array in (x, *outs)}
    total = tiler.need([x, *outs])
    transposed = {
        key: tiler.empty(tuple(array.shape), array)
        for key, array in arrays.items()
        if needs_transposing(tiler, array, [x.ndim - 1], cost, total)
    }
    source, *targets = ((arrays | transposed)[id(array)] for array in (x, *outs))
    if id(x) in transposed:
        source[...] = arrays[id(x)]

    if max(array.shape[-1] for array in arrays.values()) <= longest(tiler, cost):
        map_batches(tiler, source, [x.ndim - 1], targets, cost, short)
    else:
        for line in itertools.product(*map(range, source.shape[:-1])):
            long(source[line], *(target[line] for target in targets))

    for out in outs:
        if id(out) in transposed:
            arrays[id(out)][...] = transposed[id(out)]
