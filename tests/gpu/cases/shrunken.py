"""Tiling at a size that needs no disk: the same work at the true capacity and at a small one."""

import contextlib
from unittest import mock

from support import GIB, MIB

from oversub._native import gpu
from oversub.outofcore.pager import NativePager
from oversub.outofcore.tiler import Tiler

CAPACITY = 224 * MIB
ROWS, COLUMNS = 8000, 8400  # 256 MiB of float32

_ballast = []


@contextlib.contextmanager
def shrunken():
    with mock.patch.object(NativePager, "capacity", lambda _: CAPACITY):
        yield


def both_ways(kit, make, work):
    """Pairs each result of `work(make())` run whole with the same run in tiles."""
    if not _ballast:
        kit.empty(MIB)  # the capacity is known from the first allocation on
        _ballast.append(kit.empty(gpu.operand_capacity() + GIB))  # switches tiling on
    assert gpu.exceeds_memory()
    whole, x = work(make()), make()
    declared = []

    def declare(_, ranges, guarded):
        declared.append(gpu.footprint(ranges))
        return gpu.declare(ranges, guarded)

    with (
        shrunken(),
        mock.patch.object(NativePager, "declare", declare),
        mock.patch.object(
            Tiler, "tile_size", autospec=True, side_effect=Tiler.tile_size
        ) as planned,
    ):
        tiled = work(x)
    assert planned.called, "nothing was tiled"
    assert max(declared) <= CAPACITY, max(declared)
    whole, tiled = (r if isinstance(r, tuple) else (r,) for r in (whole, tiled))
    return enumerate(zip(whole, tiled, strict=True))
