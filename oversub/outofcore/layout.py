"""Which bytes a strided array covers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Range = tuple[int, int]  # address and size
Shape = tuple[int, ...]
Box = tuple[slice, ...]  # one slice, with a start and a stop, for each axis

_MOST_RANGES = 4096


class View(NamedTuple):
    address: int  # of the first element
    shape: Shape
    strides: Shape  # in bytes; may be zero or negative
    itemsize: int
    block: Range  # the allocation that it lies in
    divisible: bool = True  # whether a launch may name part of that, rather than all

    def part(self, box: Box) -> View:
        """What `box` selects. Its axes line up from the right, as in broadcasting."""
        cuts = cut_for(self.shape, box)
        offset = sum(cut.start * stride for cut, stride in zip(cuts, self.strides, strict=True))
        shape = tuple(cut.stop - cut.start for cut in cuts)
        return self._replace(address=self.address + offset, shape=shape)

    def ranges(self, gap: int) -> list[Range]:
        """Ranges that cover every element. Holes of less than `gap` bytes are covered too."""
        if 0 in self.shape:
            return []
        axes = [(s, n) for s, n in zip(self.strides, self.shape, strict=True) if s and n > 1]
        lowest = self.address + sum(stride * (length - 1) for stride, length in axes if stride < 0)
        axes = sorted(((abs(stride), length) for stride, length in axes), reverse=True)
        count = math.prod(length for _, length in axes)
        run = self.itemsize
        while axes and (axes[-1][0] - run < gap or count > _MOST_RANGES):
            stride, length = axes.pop()
            run += stride * (length - 1)
            count //= length
        steps = (range(0, stride * length, stride) for stride, length in axes)
        return [(lowest + sum(offsets), run) for offsets in itertools.product(*steps)]

    def may_overlap(self, other: View) -> bool:
        mine, theirs = self.ranges(2**63), other.ranges(2**63)
        if not mine or not theirs:
            return False
        return mine[0][0] < sum(theirs[0]) and theirs[0][0] < sum(mine[0])


def cut_for(shape: Shape, box: Box) -> Box:
    """The slices that take `box` from an array that is broadcast to it."""
    cuts = box[len(box) - len(shape) :]
    return tuple(slice(0, 1) if n == 1 else cut for n, cut in zip(shape, cuts, strict=True))


def broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that all of these broadcast to, if there is one."""
    result = []
    for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = set(lengths) - {1}
        if len(others) > 1:
            return None
        result.append(others.pop() if others else 1)
    return tuple(reversed(result))


def axis_index(axis: Any, ndim: int) -> int | None:
    """Counted from the start. None unless it is one of the axes."""
    is_axis = hasattr(axis, "__index__") and -ndim <= axis < ndim
    return int(axis) % ndim if is_axis else None


def at_origin(extents: Sequence[int]) -> Box:
    return tuple(slice(0, extent) for extent in extents)
