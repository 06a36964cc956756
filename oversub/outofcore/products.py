"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from oversub.outofcore import planner
from oversub.outofcore.call import Array
from oversub.outofcore.elementwise import apart
from oversub.outofcore.layout import Box, Shape, broadcast
from oversub.outofcore.tiler import Tiler


def product_shape(a: Array, b: Array) -> Shape | None:
    """The shape of `a @ b`, or None if there is no such product."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        return None
    batch = broadcast([tuple(a.shape[:-2]), tuple(b.shape[:-2])])
    if batch is None:
        return None
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))


def matmul(
    tiler: Tiler,
    a: Array,
    b: Array,
    out: Array,
    dtype: Any,
    finish: Callable[[Array, Box], Array] = lambda block, _: block,
    widen: bool = False,
) -> None:
    """Writes `a @ b` to `out`. Each block passes through `finish`, with its box in `out`.

    `dtype` is the product's own type, which is cast to that of `out` last. With `widen`,
    blocks always have the type that sums are kept in.
    """
    a, b = apart(tiler, a, out), apart(tiler, b, out)
    has_rows, has_columns = a.ndim > 1, b.ndim > 1
    a = a if has_rows else a[None, :]
    b = b if has_columns else b[:, None]
    matrix = out if has_columns else out[..., None]
    matrix = matrix if has_rows else matrix[..., None, :]

    # The space to cut is (batch..., rows, columns, depth).
    depth = a.shape[-1]
    shape = (*matrix.shape, depth)
    spread = [a[..., :, None, :], b.swapaxes(-1, -2)[..., None, :, :], matrix[..., None]]
    wide = tiler.widened(dtype)
    # Every element is read many times, so tiles must stay on the GPU, and larger ones move less.
    extents = tiler.plan(
        shape, spread, scratch=2 * max(4, out.itemsize, dtype.itemsize), limit=5 * tiler.tile_size()
    )

    for box in planner.boxes(shape[:-1], extents[:-1]):
        *batch, rows, columns = box
        block = None
        for (inner,) in planner.boxes((depth,), extents[-1:]):
            left = tiler.cut(a, (*batch, rows, inner))
            right = tiler.cut(b, (*batch, inner, columns))
            if widen or extents[-1] < depth:
                left, right = tiler.cast(left, wide), tiler.cast(right, wide)
            if block is None:
                block = left @ right
            else:
                block += left @ right
        assert block is not None
        kept = (slice(None) if has_rows else 0, slice(None) if has_columns else 0)
        place = (*batch, *[rows][:has_rows], *[columns][:has_columns])
        out[place or ...] = finish(block[(..., *kept)], place)
