"""Cuts a space of indices into tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from oversub.outofcore.layout import Box, Shape

# Long tiles start on multiples of this many elements, which keeps vectorised kernels in use.
_ALIGNMENT = 64
_INT32_MAX = 2**31 - 1


def tile_extents(
    shape: Shape, cost: Callable[[Shape], int], limit: int, least: Shape, strides: Shape
) -> Shape:
    """Halves the axis that saves most until a tile costs at most `limit`, or is down to `least`.

    Memory comes in chunks, so a halving may save nothing yet; then the axis with the longest reach
    in memory goes first, as told by `strides`.
    """
    extents = shape
    while cost(extents) > limit:
        choices = []
        for axis, extent in enumerate(extents):
            if extent > least[axis]:
                halved = (*extents[:axis], max(least[axis], _half(extent)), *extents[axis + 1 :])
                choices.append((cost(halved), -extent * strides[axis], halved))
        if not choices:
            break
        extents = min(choices)[-1]
    return extents


def _half(extent: int) -> int:
    half = -(-extent // 2)
    return half + -half % _ALIGNMENT if half > 4 * _ALIGNMENT else half


def grid_shape(shape: Shape, extents: Shape) -> Shape:
    return tuple(-(-length // extent) for length, extent in zip(shape, extents, strict=True))


def boxes(shape: Shape, extents: Shape) -> Iterator[Box]:
    """Every tile, with the last axis changing fastest."""
    cuts = (
        [slice(start, min(start + extent, length)) for start in range(0, length, extent)]
        for length, extent in zip(shape, extents, strict=True)
    )
    return itertools.product(*cuts)


def serpentine(shape: Shape, extents: Shape) -> Iterator[Box]:
    """As `boxes`, but each axis runs to and fro, so that neighbours differ along one axis only."""
    order: list[Box] = [()]
    for length, extent in zip(shape, extents, strict=True):
        cuts = [cut for (cut,) in boxes((length,), (extent,))]
        order = [(*box, cut) for n, box in enumerate(order) for cut in cuts[:: -1 if n % 2 else 1]]
    return iter(order)


def pieces(count: int, most: int, period: int) -> Iterator[slice]:
    """Cuts a run of random numbers where a generator's threads all stand at the same point.

    Each piece starts on a multiple of `period` and is at least that long, as a short launch would
    use fewer threads. They are about `most` long.
    """
    length = max(1, most // period) * period
    start = 0
    while count - start >= length + period:
        yield slice(start, start + length)
        start += length
    yield slice(start, count)


def coalesced(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """The same elements in the order of memory, with the fewest axes (and at least one)."""
    axes: list[tuple[int, int]] = []
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length == 1:
            continue
        if axes and math.prod(axes[-1]) == stride:
            axes[-1] = (axes[-1][0], axes[-1][1] * length)
        else:
            axes.append((stride, length))
    merged_strides, merged_shape = zip(*reversed(axes or [(1, 1)]), strict=True)
    return merged_shape, merged_strides


def launches_32_bit(box: Box, strides: Sequence[int], most: int = _INT32_MAX) -> Iterator[Box]:
    """The launches that PyTorch makes of one operation, so that byte offsets fit in 32 bits."""
    lengths = [cut.stop - cut.start for cut in box]
    reaches = [(length - 1) * stride for length, stride in zip(lengths, strides, strict=True)]
    if math.prod(lengths) <= most and 1 + sum(reaches) <= most:
        yield box
        return
    axis = reaches.index(max(reaches))
    middle = box[axis].start + lengths[axis] // 2
    for half in slice(box[axis].start, middle), slice(middle, box[axis].stop):
        yield from launches_32_bit((*box[:axis], half, *box[axis + 1 :]), strides, most)
