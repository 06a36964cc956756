"""Runs a call whole, has it tiled, or refuses it.

The algorithms are written with the framework's ordinary operations on slices. Each of those comes
back here, fits, and is run whole with its own ranges declared to the pager.
"""

from __future__ import annotations

import functools
import gc
import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from oversub.config.sizes import format_size
from oversub.outofcore import planner
from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import Box, Range, Shape, View, at_origin, cut_for
from oversub.outofcore.pager import Pager
from oversub.outofcore.progress import Progress
from oversub.runtime.attribution.out_of_memory import host_cure, with_holders

# Returns the call's result, or NotImplemented to have it run whole.
Rule = Callable[[Any, Call], Any]
Step = TypeVar("Step")

_GIB = 2**30
_DEEPEST = 24  # rules within rules; past this, tiles are no longer getting smaller
_TILES_AHEAD = 2


class _Thread(threading.local):
    declared: dict[Range, list[Range]] | None = None  # by allocation, for the call in progress
    cancelled = 0
    in_place: Range = (0, 0)  # the allocation that a tile is being loaded from, or stored to
    is_cut = False  # the outermost call has begun a pass, so those within it are on tiles
    progress: Progress | None = None

    def __init__(self) -> None:
        self.calls: list[Call] = []  # those whose rules are running, the outermost first


class Tiler(ABC):
    """A front end supplies the abstract methods."""

    xp: Any  # the framework's module, for the functions that it spells as NumPy does
    array_type: type

    def __init__(self, pager: Pager) -> None:
        self.pager = pager
        self._thread = _Thread()

    @abstractmethod
    def view(self, array: Array) -> View | None:
        """None for an array that is not on the GPU."""

    @abstractmethod
    def empty(self, shape: Shape, like: Array, keep_order: bool = False) -> Array:
        """With the type and device of `like`, and if asked with its order of axes in memory."""

    @abstractmethod
    def cast(self, array: Array, dtype: Any) -> Array:
        """The array itself if it has that type already."""

    @abstractmethod
    def widened(self, dtype: Any) -> Any:
        """The type that sums of `dtype` are kept in."""

    @abstractmethod
    def positions(self, mask: Array) -> Array:
        """Where a vector is true."""

    @abstractmethod
    def out_of_memory(self, need: int, message: str) -> Exception: ...

    # These are spelled as in the array API standard, which NumPy and PyTorch follow.

    def argsort(self, array: Array) -> Array:
        """Stable and ascending, along the last axis."""
        return self.xp.argsort(array, stable=True)

    def arange(self, length: int, like: Array) -> Array:
        """As 64-bit integers, on the device of `like`."""
        return self.xp.arange(length, device=like.device)

    def upload(self, numbers: list[int], like: Array) -> Array:
        """As 64-bit integers, on the device of `like`."""
        return self.xp.asarray(numbers, device=like.device)

    def block_of(self, memory: Range, borrowed: bool) -> tuple[Range, bool]:
        """The allocation around an array's memory, and whether a launch may name part of it.

        It may not if a pool could put the launch's result in the rest. `borrowed` memory is another
        library's, of which the array is a view.
        """
        block = self.pager.allocation_of(memory[0]) if memory[1] else (0, 0)
        if not block[1]:
            block = memory
        alone = borrowed or memory[1] >= block[1] - self.pager.large // 4
        return block, alone and block[1] >= self.pager.large

    # Deciding

    def handle(self, call: Call, rule: Rule | None) -> Any:
        thread = self._thread
        if rule and len(thread.calls) < _DEEPEST:
            thread.calls.append(call)
            modules = len(sys.modules)
            try:
                result = rule(self, call)
            finally:
                thread.calls.pop()
                if thread.progress and not thread.calls:
                    thread.progress.erase()
                    thread.progress, thread.is_cut = None, False
                # PyTorch's lazy imports leave our frames, and so the arrays, in a reference cycle.
                if len(sys.modules) > modules and not thread.calls:
                    gc.collect()
            if result is not NotImplemented:
                return result
        return self.run_whole(call)

    def need(self, arrays: Sequence[Array]) -> int:
        return self.pager.footprint([r for view in self._views(arrays) for r in self._named(view)])

    def must_tile(self, arrays: Sequence[Array], fresh: int = 0) -> bool:
        """Whether these and `fresh` bytes more leave too thin a margin: the capacity may shrink."""
        need, capacity = self.need(arrays) + fresh, self.pager.capacity()
        if need <= capacity * 3 // 4:
            return False
        # A tile of a small array costs the whole allocation too, and would be cut again and again.
        is_small_tile = self._thread.is_cut and fresh <= 3 * self.tile_size() and need <= capacity
        return not is_small_tile or any(map(self.is_large, arrays))

    def exceeds_device(self, arrays: Sequence[Array], fresh: int = 0) -> bool:
        """For work that reads its operands many times, which is ruinous over the bus."""
        if self._thread.is_cut or not self.pager.may_exceed_device():
            return False
        if not any(map(self.is_large, arrays)):
            return False
        return self.need(arrays) + fresh > self.pager.device_budget()

    def is_large(self, array: Array) -> bool:
        view = self.view(array)
        return view is not None and view.divisible

    # Running

    def run_whole(self, call: Call, workspace: int = 0) -> Any:
        """`workspace` is what the call is known to allocate, if it must not be stopped half-way."""
        arrays = call.arrays(self.array_type)
        capacity = self.pager.capacity() - workspace
        need = self.need(arrays)
        if need <= capacity:
            return self.launch(call)
        # A column, say, has a few bytes in every chunk, and only a copy of it costs its own size.
        scattered = {id(a): a for a in arrays if self.need([a]) > 2 * self._own_size(a) > 0}
        scattered = {key: a for key, a in scattered.items() if self.is_large(a)}
        rest = [array for array in arrays if id(array) not in scattered]
        need = min(need, self.need(rest) + sum(map(self._own_size, scattered.values())))
        if need > capacity:
            if not workspace and not call.outputs(self.array_type):
                workspace = max(map(self._own_size, arrays), default=0)  # a guess at its result
            raise self.refusal(call.name, need + workspace)
        copies = {key: self.copy(array) for key, array in scattered.items()}
        result = self.launch(call.with_arrays(self.array_type, lambda a: copies.get(id(a), a)))
        for array in call.outputs(self.array_type):
            if id(array) in copies:
                array[...] = copies[id(array)]
        originals = {id(copy): scattered[key] for key, copy in copies.items()}
        if type(result) is tuple:
            return tuple(originals.get(id(part), part) for part in result)
        return originals.get(id(result), result)

    def launch(self, call: Call, arrays: Sequence[Array] | None = None) -> Any:
        """Makes the call with the ranges of `arrays`, by default its own, declared."""
        thread = self._thread
        own: dict[Range, list[Range]] = {}
        for view in self._views(call.arrays(self.array_type) if arrays is None else arrays):
            if view.block[1] >= self.pager.large:
                own.setdefault(view.block, []).extend(self._named(view))
        outer = thread.declared
        try:
            self._declare((outer or {}) | own)
            if not thread.cancelled:  # else the enclosing call has failed already
                result = call()
        finally:
            self._declare(outer)
            if cancelled := thread.cancelled:
                if outer is None:
                    thread.cancelled = 0
                # Any other error came of reading what the cancelled launch did not write.
                raise self.refusal(call.name, cancelled) from None
        return result

    def refusal(self, name: str, need: int) -> Exception:
        capacity = self.pager.capacity()
        if self.pager.maps_host():
            enough = math.ceil((self.pager.host_budget() + max(0, need - capacity)) * 1.05 / _GIB)
            where, cure = "GPU memory and RAM", host_cure(f"{enough}G")
        else:
            where, cure = "GPU memory", "let kernels use host memory (see `oversub doctor`)"
        return self.out_of_memory(
            need,
            with_holders(
                f"oversub: {name} cannot be split into tiles, and needs about {format_size(need)} "
                f"in {where} at once, where the budgets leave {format_size(capacity)}. "
                f"Apply it to slices, or {cure}."
            ),
        )

    def _declare(self, declared: dict[Range, list[Range]] | None) -> None:
        thread = self._thread
        thread.declared = declared
        ranges = [r for block_ranges in (declared or {}).values() for r in block_ranges]
        thread.cancelled = self.pager.declare(ranges, declared is not None) or thread.cancelled

    # Tiling

    def tile_size(self) -> int:
        """Small enough for several tiles to be on the GPU: in use, arriving and leaving."""
        return min(self.pager.device_budget(), self.pager.capacity()) // 8

    def plan(
        self,
        shape: Shape,
        arrays: Sequence[Array],
        scratch: int = 0,
        least: Shape | None = None,
        limit: int | None = None,
    ) -> Shape:
        """A tile's extents, for `arrays` that broadcast to `shape`.

        Work on a tile allocates `scratch` bytes for each element of its largest array.
        """
        views = self._views(arrays)
        large = [view for view in views if view.divisible]
        least = tuple(map(min, shape, least or (1,) * len(shape)))
        padded = [(0,) * (len(shape) - len(view.shape)) + view.strides for view in views]
        strides = tuple(
            max((abs(s[axis]) for s in padded), default=0) for axis in range(len(shape))
        )

        def footprint(extents: Shape) -> int:
            return self.pager.footprint(self._ranges(large, at_origin(extents)))

        def cost(extents: Shape) -> int:
            box = at_origin(extents)
            elements = max((math.prod(view.part(box).shape) for view in views), default=0)
            return footprint(extents) + scratch * elements

        def within(limit: int) -> Shape:
            # However few its elements, a tile takes a chunk or two of each array.
            limit = max(limit, min(3 * cost(least), self.pager.capacity() // 2))
            return planner.tile_extents(shape, cost, limit, least, strides)

        if cost(least) > self.pager.capacity() * 3 // 4:
            raise self.refusal("even the smallest tile of this operation", cost(least) * 2)
        extents = within(limit or self.tile_size())
        # Arrays laid out across each other, as in a transpose, pass through once for each row of
        # tiles. Then tiles are made as large as they can be.
        traffic = math.prod(planner.grid_shape(shape, extents)) * footprint(extents)
        if limit is None and traffic > 3 * footprint(shape):
            extents = within(self.pager.capacity() // 2)
        return extents

    def tiles(
        self, shape: Shape, extents: Shape, arrays: Sequence[Array], in_order: bool = False
    ) -> Iterator[Box]:
        """Every tile, for `arrays` that broadcast to `shape`.

        Unless `in_order`, those in memory come first, before the others push them out to disk.
        """
        ranges_of = functools.partial(self._ranges, self._large_views(arrays))
        order = list(planner.boxes(shape, extents))
        return self._pass(order, ranges_of, len(order) if in_order else 0)

    def steps(
        self,
        steps: Sequence[Step],
        operands: Callable[[Step], Sequence[Array]],
        in_order: int | None = None,
    ) -> Iterator[Step]:
        """As `tiles`, for work whose operands are not all cut by one box.

        So many of the first steps are `in_order`; by default all.
        """

        def ranges_of(step: Step) -> list[Range]:
            return [r for view in self._large_views(operands(step)) for r in self._named(view)]

        return self._pass(steps, ranges_of, len(steps) if in_order is None else in_order)

    def _pass(
        self, steps: Sequence[Step], ranges_of: Callable[[Step], list[Range]], in_order: int
    ) -> Iterator[Step]:
        """The one loop over tiles: it prefetches those to come, and shows the progress."""
        free = sorted(steps[in_order:], key=lambda step: self.pager.spilled(ranges_of(step)))
        steps = [*steps[:in_order], *free]
        ranges = functools.lru_cache(_TILES_AHEAD + 1)(lambda index: ranges_of(steps[index]))
        room = (_TILES_AHEAD + 1) * self.tile_size()
        for index in self._counted(len(steps)):
            yield steps[index]
            wanted = list(ranges(index))
            most = self.pager.footprint(wanted) + room
            for coming in range(index + 1, min(index + 1 + _TILES_AHEAD, len(steps))):
                wanted += ranges(coming)
                if self.pager.footprint(wanted) > most:
                    break
                for address, size in ranges(coming):
                    self.pager.prefetch(address, size)

    def _counted(self, count: int) -> Iterator[int]:
        thread = self._thread
        if not thread.calls:
            return iter(range(count))
        thread.is_cut = True
        if not thread.progress:
            # CuPy's kernels are entered through `__call__`, and named by the rule within.
            names = (call.name for call in thread.calls if not call.name.startswith("_"))
            thread.progress = Progress(next(names, thread.calls[0].name.strip("_")))
        return thread.progress.count(count)

    def cut(self, array: Array, box: Box) -> Array:
        """The part of an array that is broadcast to `box`."""
        return array[cut_for(tuple(array.shape), box)] if array.ndim else array

    def corner(self, array: Array) -> Array:
        """Enough of an array for an operation to show its result's type and order of axes."""
        return array[(slice(0, 2),) * array.ndim] if array.ndim else array

    def copy(self, array: Array) -> Array:
        copy = self.empty(tuple(array.shape), array, keep_order=True)
        copy[...] = array
        return copy

    def load(self, tile: Array, part: Array) -> Array:
        """Copies a part of a large array to `tile`, without paging in the chunks around it."""
        self._copy_in_place(tile, part, self.view(part))
        return tile

    def store(self, part: Array, tile: Array) -> None:
        """The reverse of `load`."""
        self._copy_in_place(part, tile, self.view(part))

    def is_spilled(self, array: Array) -> bool:
        """A part that is to be loaded is worth prefetching only then."""
        return any(self.pager.spilled(self._named(view)) for view in self._views([array]))

    def _copy_in_place(self, target: Array, source: Array, large: View | None) -> None:
        outer = self._thread.in_place
        if large and large.divisible:
            axes = list(range(len(large.shape)))
            # CuPy's threads follow the axes, and over the bus they must follow the addresses.
            order = sorted(axes, key=lambda axis: -abs(large.strides[axis]))
            if order != axes:
                target, source = (self.xp.moveaxis(a, order, axes) for a in (target, source))
            self._leave_in_place(large.block)
        try:
            target[...] = source
        finally:
            self._leave_in_place(outer)

    def _leave_in_place(self, allocation: Range) -> None:
        self._thread.in_place = allocation
        self.pager.leave_in_place(allocation)

    def _own_size(self, array: Array) -> int:
        return math.prod(array.shape) * int(array.itemsize) if self.view(array) else 0

    def _views(self, arrays: Sequence[Array]) -> list[View]:
        return [view for view in map(self.view, arrays) if view]

    def _large_views(self, arrays: Sequence[Array]) -> list[View]:
        return [view for view in self._views(arrays) if view.divisible]

    def _named(self, view: View) -> list[Range]:
        if view.divisible:
            return view.ranges(self.pager.granule)
        return [view.block] if view.block[1] else []

    def _ranges(self, views: Sequence[View], box: Box) -> list[Range]:
        return [r for view in views for r in view.part(box).ranges(self.pager.granule)]
