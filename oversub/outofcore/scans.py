"""Cumulative sums, products and the like."""

from __future__ import annotations

from collections.abc import Callable

from oversub.outofcore.call import Array
from oversub.outofcore.elementwise import unaliased
from oversub.outofcore.layout import Shape
from oversub.outofcore.tiler import Tiler


def scan(
    tiler: Tiler,
    x: Array,
    axis: int,
    out: Array,
    accumulate: Callable[..., Array],
    combine: Callable[[Array, Array], Array],
) -> None:
    """Scans `x`, as the type of `out`, in one pass. `out` may be `x`; neither may be empty.

    `accumulate(tile, axis, dtype=...)` is the scan of `combine`, as `cumsum` is that of `add`.
    """
    x = unaliased(tiler, x, [out])
    shape: Shape = tuple(x.shape)
    wide = tiler.widened(out.dtype)
    extents = tiler.plan(shape, [x, out], scratch=4 * wide.itemsize)
    lead = (slice(None),) * axis
    carries = None
    for box in tiler.tiles(shape, extents, [x, out], in_order=extents[axis] < shape[axis]):
        tile = tiler.cast(tiler.cast(x[box], out.dtype), wide)
        across = (*box[:axis], slice(None), *box[axis + 1 :])
        if box[axis].start:
            # Taken in first, since a tile's own product may overflow where the whole does not.
            assert carries is not None
            tile = tiler.copy(tile)
            first = (*lead, slice(0, 1))
            tile[first] = combine(carries[across], tile[first])
        tile = accumulate(tile, axis, dtype=wide)
        out[box] = tile
        if box[axis].stop < shape[axis]:
            if carries is None:
                carries = tiler.empty((*shape[:axis], 1, *shape[axis + 1 :]), tile)
            carries[across] = tile[(*lead, slice(-1, None))]
