"""Boolean masks, and the positions of non-zero elements.

One pass counts what each tile selects. That gives every tile its place in the result, for the next.
A mask covers the axes of its array from `axis` on. Neither may be empty.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from oversub.outofcore import indexing
from oversub.outofcore.call import Array
from oversub.outofcore.elementwise import apart
from oversub.outofcore.layout import Box, Shape
from oversub.outofcore.tiler import Tiler

_BYTES_PER_POSITION = 24  # the running count, and the positions


class Selection:
    """What a vector `mask` selects along one axis of `x`."""

    def __init__(self, tiler: Tiler, x: Array, mask: Array, axis: int, scratch: int = 0) -> None:
        self._tiler, self._mask, self._axis = tiler, mask, axis
        self._shape: Shape = tuple(x.shape)
        self._arrays = [x, mask[(..., *[None] * (x.ndim - axis - 1))]]
        scratch += 2 * x.itemsize + _BYTES_PER_POSITION
        self._extents = tiler.plan(self._shape, self._arrays, scratch)
        counts = {
            cut.start: tiler.xp.count_nonzero(mask[cut])
            for (cut,) in tiler.tiles(tuple(mask.shape), (self._extents[axis],), [mask])
        }
        self._offsets = [0, *itertools.accumulate(int(counts[at]) for at in sorted(counts))]
        self.shape = (*self._shape[:axis], self._offsets[-1], *self._shape[axis + 1 :])

    def __iter__(self) -> Iterator[tuple[Box, Array, Box]]:
        """A tile of `x`, the positions in it along the axis, and their place in the result."""
        axis = self._axis
        for box in self._tiler.tiles(self._shape, self._extents, self._arrays):
            number = box[axis].start // self._extents[axis]
            start, stop = self._offsets[number : number + 2]
            if start < stop:
                place = (*box[:axis], slice(start, stop), *box[axis + 1 :])
                yield box, self._tiler.positions(self._mask[box[axis]]), place


def nonzero(tiler: Tiler, x: Array) -> Array:
    """One row of indices for each non-zero element, as from `argwhere`."""
    flat = x.reshape(-1)
    selection = Selection(tiler, flat, flat, 0, scratch=24)
    out = tiler.empty((*selection.shape, x.ndim), tiler.arange(0, x))
    for (cut,), positions, (place,) in selection:
        positions = positions + cut.start
        for axis in range(x.ndim):
            out[place, axis] = positions // math.prod(x.shape[axis + 1 :]) % x.shape[axis]
    return out


def select(tiler: Tiler, x: Array, mask: Array, axis: int = 0) -> Array:
    """`x[mask]`."""
    x = indexing.merged(x, axis, axis + mask.ndim)
    selection = Selection(tiler, x, mask.reshape(-1), axis)
    out = tiler.empty(selection.shape, x)
    for box, positions, place in selection:
        out[place] = x[box][(*[slice(None)] * axis, positions)]
    return out


def assign(tiler: Tiler, x: Array, mask: Array, values: Array, axis: int = 0) -> None:
    """`x[mask] = values`. Values that do not broadcast raise the framework's error, first."""
    mask, values = apart(tiler, mask, x), apart(tiler, values, x)
    with indexing.merged_for_writing(tiler, x, axis, axis + mask.ndim) as flat:
        selection = Selection(tiler, flat, mask.reshape(-1), axis)
        values = tiler.xp.broadcast_to(values, selection.shape)
        for box, positions, place in selection:
            flat[box][(*[slice(None)] * axis, positions)] = values[place]
