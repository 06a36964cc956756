"""The distinct values of an array."""

from __future__ import annotations

from typing import NamedTuple

from oversub.outofcore import indexing, masks, scans, sorting
from oversub.outofcore.call import Array
from oversub.outofcore.elementwise import generate
from oversub.outofcore.layout import Box
from oversub.outofcore.tiler import Tiler


class Unique(NamedTuple):
    """None for what was not asked for."""

    values: Array
    firsts: Array  # where each first occurs, in the flattened array
    inverse: Array  # in the array's own shape
    counts: Array


def unique(
    tiler: Tiler,
    x: Array,
    firsts: bool = False,
    inverse: bool = False,
    counts: bool = False,
    equal_nan: bool = False,
) -> Unique:
    """The values are in ascending order. `x` must not be empty."""
    xp, flat = tiler.xp, x.reshape(-1)
    shape, integer = tuple(flat.shape), tiler.arange(1, x)
    ordered = tiler.empty(shape, flat)
    order = tiler.empty(shape, integer) if firsts or inverse else None
    sorting.sort(tiler, flat, 0, ordered, order)

    def mark_changes(tile: Array, box: Box) -> None:
        before, after = ordered[:-1][box], ordered[1:][box]
        tile[...] = (after != before) & (before == before) if equal_nan else after != before

    is_first = tiler.empty(shape, integer == 0)
    is_first[:1] = True
    if shape[0] > 1:
        generate(tiler, is_first[1:], mark_changes, scratch=x.itemsize + 3)

    first_places = group_of = sizes = None
    if firsts:
        first_places = masks.select(tiler, order, is_first)
    if inverse:
        ranks, group_of = tiler.empty(shape, integer), tiler.empty(tuple(x.shape), integer)
        scans.scan(tiler, is_first, 0, ranks, xp.cumsum, xp.add)

        def put(part: Array, local: Array, part_ranks: Array) -> None:
            part[local] = part_ranks - 1

        indexing.scatter(tiler, group_of.reshape(-1), 0, order, ranks, put)
    if counts:
        starts = masks.nonzero(tiler, is_first)[:, 0]
        sizes = tiler.empty(tuple(starts.shape), starts)
        sizes[:-1], sizes[-1:] = starts[1:], shape[0]
        sizes -= starts
    return Unique(masks.select(tiler, ordered, is_first), first_places, group_of, sizes)
