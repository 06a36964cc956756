"""Where the memory is, and who holds it. Sizes are in bytes."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from oversub._native import insight as native

_MOST_HOLDERS = 100


@dataclass(frozen=True)
class Part:
    name: str
    size: int
    """Only a remainder can be negative, if estimates are too high."""
    basis: Literal["measured", "estimated", "remainder"]
    detail: str


@dataclass(frozen=True)
class Breakdown:
    """Of one GPU, or of the host. The parts add up to `used`."""

    title: str
    device: int | None
    used: int
    total: int
    source: str
    """Where `used` and `total` come from."""
    parts: tuple[Part, ...]
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Frame:
    """In a compiled program, `file` is the binary and an offset in it, and `line` is 0."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Holder:
    """All of one kind that one line has allocated and that is still live, in whichever tier."""

    device: int | None
    """None for the host."""
    size: int
    count: int
    what: str
    where: str
    stack: tuple[Frame, ...]
    """Of one of the allocations: the line itself, then its callers."""


def read_breakdown() -> tuple[Breakdown, ...]:
    with _small_cupy_arrays_counted():
        rows = native.breakdowns()
    return tuple(
        Breakdown(title, device, used, total, source, tuple(Part(*part) for part in parts), text)
        for title, device, used, total, source, parts, text in rows
    )


def read_holders() -> tuple[Holder, ...]:
    with _small_cupy_arrays_counted():
        rows = native.holders(_MOST_HOLDERS)
    return tuple(
        Holder(device, size, count, what, where, tuple(Frame(*frame) for frame in stack))
        for device, size, count, what, where, stack in rows
    )


@contextlib.contextmanager
def _small_cupy_arrays_counted() -> Iterator[None]:
    """Only the pool knows how much they take, and it can be asked only of the current GPU."""
    cupy = sys.modules.get("cupy")
    if not cupy or not native.has_cupy_segments():
        yield
        return
    try:
        device, used = cupy.cuda.runtime.getDevice(), cupy.get_default_memory_pool().used_bytes()
    except RuntimeError:  # The context has faulted.
        device, used = 0, None
    native.set_cupy_use(device, used)
    try:
        yield
    finally:
        native.set_cupy_use(device, None)
