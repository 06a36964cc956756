"""What tiling asks of the pager."""

from __future__ import annotations

from typing import Protocol

from oversub._native import gpu
from oversub.outofcore.layout import Range
from oversub.runtime import statistics


class Pager(Protocol):
    granule: int  # smaller holes in a view are not worth describing
    large: int  # from this size up, the pools give an array its allocation to itself

    def capacity(self) -> int:
        """Bytes that one launch may name: the room on the GPU, and in RAM if it `maps_host`."""

    def maps_host(self) -> bool:
        """Whether kernels can use data that is in RAM."""

    def device_budget(self) -> int:
        """The limit in force on one GPU."""

    def host_budget(self) -> int: ...

    def may_exceed_device(self) -> bool:
        """Whether an operation could be larger than the GPU, and tiles could help it."""

    def allocation_of(self, address: int) -> Range:
        """(0, 0) if the address is not in paged memory."""

    def footprint(self, ranges: list[Range]) -> int:
        """Bytes of the chunks that these ranges touch."""

    def spilled(self, ranges: list[Range]) -> int:
        """Bytes of these ranges that would have to be read from disk."""

    def prefetch(self, address: int, size: int) -> None: ...

    def leave_in_place(self, allocation: Range) -> None:
        """This thread's calls use it where it lies, on the GPU or in RAM. (0, 0) ends that."""

    def declare(self, ranges: list[Range], guarded: bool) -> int:
        """Narrows what this thread's launches name in the allocations that `ranges` lie in.

        While `guarded`, a launch that names too much is cancelled, and so are those after it.
        Returns the bytes that such a launch named since the last call, or 0.
        """


class NativePager:
    granule = 2 * 2**20
    large = 128 * 2**20

    def capacity(self) -> int:
        return gpu.operand_capacity()

    def maps_host(self) -> bool:
        return gpu.maps_host()

    def device_budget(self) -> int:
        return gpu.device_limit()

    def host_budget(self) -> int:
        return statistics.read().host.limit

    def may_exceed_device(self) -> bool:
        return gpu.may_exceed_device()

    def allocation_of(self, address: int) -> Range:
        return gpu.allocation_of(address)

    def footprint(self, ranges: list[Range]) -> int:
        return gpu.footprint(ranges)

    def spilled(self, ranges: list[Range]) -> int:
        return gpu.spilled(ranges)

    def prefetch(self, address: int, size: int) -> None:
        gpu.prefetch(address, size)

    def leave_in_place(self, allocation: Range) -> None:
        gpu.leave_in_place(*allocation)

    def declare(self, ranges: list[Range], guarded: bool) -> int:
        return gpu.declare(ranges, guarded)
