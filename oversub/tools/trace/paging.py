"""The pager's events: its moves, and the stalls of calls that waited for them."""

from collections.abc import Iterator
from typing import NamedTuple

from oversub.tools.trace import format
from oversub.tools.trace.model import ROUTES

CAUSES = ("loading", "write_back", "disk", "remapping", "kernels", "other")


class Move(NamedTuple):
    """The first six are times and lengths of time. `route` is None if the chunk stayed in place."""

    start: int
    end: int
    transfer_start: int
    transfer_end: int
    remapping: int
    pinning: int
    address: int
    size: int
    device: int
    route: str | None
    copied: bool

    def phases(self) -> Iterator[tuple[str, int, int]]:
        """What was busy, from when until when: a route, "pinning" or "remapping".

        Only the lengths of the last two are recorded. They are placed in the order of a mover's
        work: it pins, unmaps, copies, and maps what it has brought to the GPU.
        """
        pinned = min(self.start + self.pinning, self.end)
        arrives = self.copied and self.route == "to_device"
        mapping = min(self.remapping, self.end - self.transfer_end) if arrives else 0
        if self.pinning:
            yield "pinning", self.start, pinned
        if self.remapping > mapping:
            yield "remapping", pinned, min(pinned + self.remapping - mapping, self.end)
        if self.copied and self.route:
            yield self.route, self.transfer_start, self.transfer_end
        if mapping:
            yield "remapping", self.end - mapping, self.end


class Stall(NamedTuple):
    start: int
    end: int
    operands: int
    device: int
    causes: dict[str, int]
    """The time for each cause that had any. They add up to the whole."""


def move_of(time: int, payload: bytes) -> Move:
    duration, address, size, device, route, copied = format.MOVE.unpack_from(payload)
    began, ended, remapping, pinning = format.added(format.MOVE_TIMES, payload, format.MOVE.size)
    start = time - duration
    # Where the transfer was not timed, the whole move stands in for it.
    transfer = start + min(began, duration), start + min(ended or duration, duration)
    name = ROUTES[route] if route < len(ROUTES) else None
    return Move(start, time, *transfer, remapping, pinning, address, size, device, name, copied > 0)


def stall_of(time: int, payload: bytes) -> Stall:
    duration, operands, device = format.STALL.unpack_from(payload)
    measured = format.added(format.STALL_CAUSES, payload, format.STALL.size)
    whole = max(sum(measured), duration)
    parts = zip(CAUSES, (*measured, whole - sum(measured)), strict=True)
    causes = {cause: part * duration // whole for cause, part in parts if part}
    return Stall(time - duration, time, operands, device, causes)
