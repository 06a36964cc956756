"""Gathers and scatters along one axis, by a vector of indices from 0 to that axis's length."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from oversub.outofcore import planner
from oversub.outofcore.call import Array
from oversub.outofcore.elementwise import apart, may_overlap
from oversub.outofcore.layout import Shape
from oversub.outofcore.tiler import Tiler

_BYTES_PER_INDEX = 32  # masks, positions and shifted indices


def gathered_shape(table: Array, axis: int, indices: Array) -> Shape:
    return (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])


def merged(array: Array, start: int, stop: int) -> Array:
    """With the axes from `start` to `stop` as one. A copy, if they are not adjacent in memory."""
    return array.reshape(_merged_shape(array, start, stop))


def merged_for_writing(
    tiler: Tiler, array: Array, start: int, stop: int
) -> contextlib.AbstractContextManager[Array]:
    return reshaped_for_writing(tiler, array, _merged_shape(array, start, stop))


def _merged_shape(array: Array, start: int, stop: int) -> Shape:
    return (*array.shape[:start], math.prod(array.shape[start:stop]), *array.shape[stop:])


@contextlib.contextmanager
def reshaped_for_writing(tiler: Tiler, array: Array, shape: Shape) -> Iterator[Array]:
    """If reshaping takes a copy, that is copied back."""
    reshaped = array.reshape(shape)
    yield reshaped
    if not may_overlap(tiler, reshaped, array):
        array[...] = reshaped.reshape(tuple(array.shape))


def gather(tiler: Tiler, table: Array, axis: int, indices: Array, out: Array) -> None:
    """`out = table[indices]`, along `axis`."""
    lead = (slice(None),) * axis
    for part, local, rows, positions in _block_tile_pairs(tiler, table, axis, indices, out):
        rows[(*lead, positions)] = part[(*lead, local)]


def scatter(
    tiler: Tiler,
    table: Array,
    axis: int,
    indices: Array,
    values: Array,
    put: Callable[[Array, Array, Array], object],
) -> None:
    """Calls `put(part of table, indices into it, their values)` until all values are placed."""
    lead = (slice(None),) * axis
    indices, values = apart(tiler, indices, table), apart(tiler, values, table)
    for part, local, rows, positions in _block_tile_pairs(tiler, table, axis, indices, values):
        put(part, local, rows[(*lead, positions)])


def _block_tile_pairs(
    tiler: Tiler, table: Array, axis: int, indices: Array, rows: Array
) -> Iterator[tuple[Array, Array, Array, Array | slice]]:
    """Pairs each block of `rows` with each tile of the table that its indices point into.

    Yields the tile, the indices into it, the block, and their positions in the block. Random
    indices pass over the whole table for each block, so blocks are large.
    """
    shape: Shape = tuple(table.shape)
    extents = tiler.plan(shape, [table])
    others = (*shape[:axis], 1, *shape[axis + 1 :])
    one_tile = extents[axis] == shape[axis]
    limit = tiler.tile_size() if one_tile else tiler.pager.capacity() // 2
    lead = (slice(None),) * axis
    for box in planner.boxes(others, extents):
        across = (*box[:axis], slice(None), *box[axis + 1 :])
        strip, row_strip = table[across], rows[across]
        row_shape: Shape = tuple(row_strip.shape)
        row_length = math.prod(row_shape) // row_shape[axis]
        scratch = 2 * table.itemsize + -(-_BYTES_PER_INDEX // row_length)
        block_extents = tiler.plan(row_shape, [row_strip], scratch, limit=limit)
        for block_box in tiler.tiles(row_shape, block_extents, [row_strip], in_order=True):
            block, wanted = row_strip[block_box], indices[block_box[axis]]
            columns = strip[(*block_box[:axis], slice(None), *block_box[axis + 1 :])]
            lowest, highest = int(wanted.min()), int(wanted.max())
            for start in range(lowest, highest + 1, extents[axis]):
                stop = start + extents[axis]
                positions: Array | slice = slice(None)
                if highest - lowest >= extents[axis]:
                    positions = tiler.positions((wanted >= start) & (wanted < stop))
                hits = wanted[positions]
                if hits.shape[0]:
                    first, last = int(hits.min()), int(hits.max())
                    yield columns[(*lead, slice(first, last + 1))], hits - first, block, positions
