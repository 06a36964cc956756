"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from oversub.outofcore import planner
from oversub.outofcore.call import Array
from oversub.outofcore.elementwise import apart
from oversub.outofcore.layout import Box, Shape, at_origin, broadcast
from oversub.outofcore.tiler import Tiler

_WORTH_OF_WHOLE_DEPTH = 1.5  # in traffic, against tiles that cut it
# Multiplications for each element read. Below this, 10 TFLOP/s keep up with a bus of 16 GB/s.
_COMPUTE_BOUND = 512
# With no more rows or columns than one block of a kernel takes, the large operand is read once.
_ONE_PASS = 128


def product_shape(a: Array, b: Array) -> Shape | None:
    """The shape of `a @ b`, or None if there is no such product."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        return None
    batch = broadcast([tuple(a.shape[:-2]), tuple(b.shape[:-2])])
    if batch is None:
        return None
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))


def must_tile(tiler: Tiler, a: Array, b: Array, arrays: Sequence[Array], fresh: int) -> bool:
    """`arrays` are all of the call's, and it allocates `fresh` bytes."""
    rereads = min(a.ndim, b.ndim) > 1 and min(a.shape[-2], b.shape[-1]) > _ONE_PASS
    return tiler.must_tile(arrays, fresh) or (rereads and tiler.exceeds_device(arrays, fresh))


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
    scratch = 2 * max(2, out.itemsize, dtype.itemsize, wide.itemsize if widen else 0)
    is_cast = widen or b.dtype != dtype
    extents, order = _schedule(tiler, shape, spread, scratch, None if is_cast else b)

    def operands(box: Box) -> list[Array]:
        *batch, rows, columns, inner = box
        return [tiler.cut(a, (*batch, rows, inner)), tiler.cut(b, (*batch, inner, columns))]

    block, summed = None, 0
    for box in tiler.steps(order, lambda box: [*operands(box), matrix[box[:-1]]]):
        left, right = operands(box)
        if widen:
            product = tiler.cast(left, wide) @ tiler.cast(right, wide)
        elif extents[-1] < depth:
            product = _partial_product(tiler, left, right, wide)
        else:
            product = left @ right
        if block is None:
            block = product
        else:
            block += product
        summed += left.shape[-1]
        if summed == depth:
            *batch, rows, columns, _ = box
            kept = (slice(None) if has_rows else 0, slice(None) if has_columns else 0)
            place = (*batch, *[rows][:has_rows], *[columns][:has_columns])
            out[place or ...] = finish(block[(..., *kept)], place)
            block, summed = None, 0


def _schedule(
    tiler: Tiler, shape: Shape, spread: list[Array], scratch: int, weights: Array | None
) -> tuple[Shape, list[Box]]:
    """The extents of the tiles, and their order. Those of one block of the result are adjacent.

    `weights` is the right operand, if it is multiplied as it is.
    """
    *batch, rows, columns, depth = shape

    def traffic(extents: Shape) -> tuple[int, int]:
        """Elements read for each matrix, with rows in the outer loop and with columns there."""
        *_, down, across, deep = planner.grid_shape(shape, extents)
        if deep == 1:  # The outer loop's operand stays on the GPU.
            return (rows + columns * down) * depth, (rows * across + columns) * depth
        return ((rows * across + columns * down) * depth,) * 2

    # Every element is read many times, so tiles must stay on the GPU, and larger ones move less.
    limit = 5 * tiler.tile_size()
    extents = tiler.plan(shape, spread, scratch, limit=limit)
    least = (*[1] * (len(shape) - 1), depth)
    thinnest = [tiler.cut(array, at_origin(least)) for array in spread]
    if tiler.need(list(filter(tiler.is_large, thinnest))) + scratch * depth <= limit:
        # With the depth whole, each sum is made by one launch and rounded once.
        whole = tiler.plan(shape, spread, scratch, least, limit)
        if min(traffic(whole)) <= _WORTH_OF_WHOLE_DEPTH * min(traffic(extents)):
            extents = whole
    if weights is not None and (room := _room_beside(tiler, weights)):
        # Half of the room is for the tiles that are arriving and leaving.
        least = (*[1] * (len(shape) - 2), columns, depth)
        beside = tiler.plan(shape, spread[::2], scratch, least, room // 2)
        if min(traffic(beside)) < min(traffic(extents)):
            extents = beside

    by_rows, by_columns = traffic(extents)
    if by_rows <= by_columns:
        return extents, list(planner.serpentine(shape, extents))
    swapped = planner.serpentine((*batch, columns, rows, depth), _swap_middle(extents))
    return extents, [_swap_middle(box) for box in swapped]


def _room_beside(tiler: Tiler, matrix: Array) -> int:
    """What is left of the GPU if this stays there whole, or 0 if it should not."""
    size, device = math.prod(matrix.shape) * matrix.itemsize, 8 * tiler.tile_size()
    # One with gaps would be copied for every tile.
    if matrix.ndim > 2 or (need := tiler.need([matrix])) > min(size * 9 // 8, device * 3 // 4):
        return 0
    return device - need


def _swap_middle(items: tuple[Any, ...]) -> tuple[Any, ...]:
    *batch, rows, columns, depth = items
    return (*batch, columns, rows, depth)


def _partial_product(tiler: Tiler, left: Array, right: Array, wide: Any) -> Array:
    """As `wide`, the type that sums are kept in.

    Where arithmetic would take longer than the bus, half precision stays on the tensor cores. It is
    then rounded once for each part of the depth, as in cuBLAS's own split sums.
    """
    rows, columns = left.shape[-2], right.shape[-1]
    if rows * columns >= _COMPUTE_BOUND * (rows + columns):
        product = left @ right
        # A part may overflow where the whole sum does not.
        if product.dtype != tiler.xp.float16 or tiler.xp.isfinite(product).all():
            return tiler.cast(product, wide)
    return tiler.cast(left, wide) @ tiler.cast(right, wide)
