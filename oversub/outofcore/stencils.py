"""Filters, whose result at each element depends on its neighbours."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from oversub.outofcore.call import Array
from oversub.outofcore.dimensions import Axis, Operand, Operation, Result, Tile, run_in_tiles
from oversub.outofcore.elementwise import apart
from oversub.outofcore.layout import Box
from oversub.outofcore.tiler import Tiler


class Halo(NamedTuple):
    width: int  # on either side, so that a tile at the edge also holds what is reflected there
    wraps: bool = False


def apply(
    tiler: Tiler,
    images: Sequence[Array],
    out: Array,
    halos: Sequence[Halo],
    compute: Callable[[list[Array]], Array],
) -> bool:
    """Fills `out`, unless no tile is small enough. `images` have its shape.

    `compute` filters parts of them as if they were whole. What it gives for the halo is dropped.
    """
    images = [apart(tiler, image, out) for image in images]
    lengths = {str(axis): length for axis, length in enumerate(out.shape)}
    spans = [functools.partial(_clipped, *each) for each in zip(halos, out.shape, strict=True)]

    def compute_tile(tile: Tile, parts: list[Array]) -> list[Array]:
        cuts = [tile[name] for name in lengths]
        box = tuple(map(_widened, halos, out.shape, cuts))
        if any(cut.start < 0 or cut.stop > n for cut, n in zip(box, out.shape, strict=True)):
            parts = [_wrapped(tiler, image, box) for image in images]
        inner = (
            slice(cut.start - wide.start, cut.stop - wide.start)
            for cut, wide in zip(cuts, box, strict=True)
        )
        return [compute(parts)[tuple(inner)]]

    operands = [Operand(image, list(map(Axis, lengths, spans))) for image in images]
    # The filtered part has a halo too.
    allocated = 2 * out.nbytes
    result = Result(list(map(Axis, lengths)), out=out)
    operation = Operation(lengths, operands, [result], compute_tile, allocated)
    return run_in_tiles(tiler, operation) is not None


def _clipped(halo: Halo, length: int, cut: slice) -> slice:
    return slice(max(0, cut.start - halo.width), min(length, cut.stop + halo.width))


def _widened(halo: Halo, length: int, cut: slice) -> slice:
    """Passes the ends of an axis that wraps and is cut."""
    if halo.wraps and cut.stop - cut.start < length:
        return slice(cut.start - halo.width, cut.stop + halo.width)
    return _clipped(halo, length, cut)


def _wrapped(tiler: Tiler, image: Array, box: Box) -> Array:
    part = tiler.empty(tuple(cut.stop - cut.start for cut in box), image)
    for pieces in itertools.product(*map(_periods, box, image.shape)):
        target, source = zip(*pieces, strict=True)
        part[target] = image[source]
    return part


def _periods(cut: slice, length: int) -> Iterator[tuple[slice, slice]]:
    """Where each repetition of an axis lies in `cut`, and which of its elements are there."""
    for origin in range(cut.start - cut.start % length, cut.stop, length):
        start, stop = max(origin, cut.start), min(origin + length, cut.stop)
        yield slice(start - cut.start, stop - cut.start), slice(start - origin, stop - origin)
