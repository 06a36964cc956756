"""Element-wise operations and concatenation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import Box, Shape, broadcast
from oversub.outofcore.tiler import Tiler


def elementwise(tiler: Tiler, call: Call, scratch: int = 0) -> Any:
    """The rule for a call whose arrays broadcast together, and which treats each element alone."""
    kind = tiler.array_type
    arrays, outputs = call.arrays(kind), call.outputs(kind)
    shape = broadcast([tuple(array.shape) for array in arrays])
    if shape is None:
        return tiler.launch(call)  # for the framework's own error
    if not outputs:
        scratch += 16 if any(array.itemsize > 4 for array in arrays) else 8
    # CuPy copies an input that overlaps an output.
    scratch += sum(array.itemsize for array in arrays if _overlapped(tiler, array, outputs))
    if 0 in shape or not tiler.must_tile(arrays, scratch * math.prod(shape)):
        return tiler.launch(call)
    if any(tuple(output.shape) != shape for output in outputs):
        return tiler.launch(call)

    results = outputs
    if outputs:
        call = call.with_arrays(kind, lambda a: unaliased(tiler, a, outputs), inputs_only=True)
    else:
        sample = tiler.launch(call.with_arrays(kind, tiler.corner))
        results = [tiler.empty(shape, part, keep_order=True) for part in _parts(sample)]
    arrays = [*call.arrays(kind), *([] if outputs else results)]
    extents = tiler.plan(shape, arrays, scratch)

    for box in tiler.tiles(shape, extents, arrays):
        tile = call.with_arrays(kind, lambda array, box=box: tiler.cut(array, box))  # type: ignore[misc]
        # A tile that starts inside a chunk can take more than the plan's first one.
        if extents != shape and tiler.must_tile(tile.arrays(kind)):
            sample = tiler.handle(tile, elementwise)
        else:
            sample = tiler.run_whole(tile)
        if not outputs:
            for result, part in zip(results, _parts(sample), strict=True):
                result[box] = part
    if isinstance(sample, kind):
        return results[0]
    return None if sample is None else type(sample)(results)


def unaliased(tiler: Tiler, array: Array, outputs: Sequence[Array]) -> Array:
    """The input itself, or a copy if an early tile could overwrite what a later one reads."""
    overlapped = _overlapped(tiler, array, outputs)
    if any(tiler.view(out) != tiler.view(array) for out in overlapped):
        return tiler.copy(array)
    return next((out for out in overlapped if out.dtype == array.dtype), array)


def apart(tiler: Tiler, array: Array, output: Array) -> Array:
    """The input itself, or a copy if it shares any memory with the output."""
    return tiler.copy(array) if may_overlap(tiler, array, output) else array


def may_overlap(tiler: Tiler, array: Array, other: Array) -> bool:
    view, target = tiler.view(array), tiler.view(other)
    return bool(view and target and view.may_overlap(target))


def generate(tiler: Tiler, out: Array, fill: Callable[[Array, Box], object], scratch: int) -> None:
    """Calls `fill(tile, box)` for each tile of `out`, for work that depends on the position."""
    shape: Shape = tuple(out.shape)
    for box in tiler.tiles(shape, tiler.plan(shape, [out], scratch), [out]):
        fill(out[box], box)


def concatenate(tiler: Tiler, parts: Sequence[Array], axis: int, out: Array) -> None:
    start = 0
    for part in [apart(tiler, part, out) for part in parts]:
        stop = start + part.shape[axis]
        out[(*[slice(None)] * axis, slice(start, stop))] = part
        start = stop


def concatenated_shape(parts: Sequence[Array], axis: int) -> Shape | None:
    """None if they do not fit together."""
    shapes = [tuple(part.shape) for part in parts]
    if not shapes or not all(-len(shape) <= axis < len(shape) for shape in shapes):
        return None
    axis %= len(shapes[0])
    others = {(shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(others) > 1 or len(set(map(len, shapes))) > 1:
        return None
    before, after = others.pop()
    return (*before, sum(shape[axis] for shape in shapes), *after)


def _overlapped(tiler: Tiler, array: Array, outputs: Sequence[Array]) -> list[Array]:
    """The outputs, other than the array itself, that may share memory with it."""
    others = [out for out in outputs if out is not array]
    view = tiler.view(array) if others else None
    return [
        out
        for out in others
        if view and (own := tiler.view(out)) and own.block == view.block and own.may_overlap(view)
    ]


def _parts(result: Any) -> Sequence[Array]:
    return result if isinstance(result, tuple | list) else [result]
