"""Rules for PyTorch's row gathers, and for the scatters that their gradients need."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from oversub.frameworks.torch.operator import deliver, named, outs, sized
from oversub.outofcore import indexing
from oversub.outofcore.call import Array, Call
from oversub.outofcore.elementwise import apart, elementwise
from oversub.outofcore.layout import broadcast
from oversub.outofcore.tiler import Rule, Tiler

_INDEX_TYPES = (torch.int32, torch.int64)


def _only_index(table: Array, indices: list[Array | None]) -> tuple[int, Array] | None:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and len(indices) <= table.ndim else None


def _too_large(tiler: Tiler, call: Call, table: Array, axis: int, indices: Array) -> bool:
    if indices.dtype not in _INDEX_TYPES or not indices.numel() or not table.numel():
        return False
    rows = math.prod(indexing.gathered_shape(table, axis, indices)) * table.itemsize
    return tiler.must_tile(call.arrays(torch.Tensor), rows)


def _checked(indices: Array, table: Array, axis: int, negatives: bool) -> Array:
    """The indices as a vector on the table's device, counted from the start."""
    length, lowest, highest = table.shape[axis], int(indices.min()), int(indices.max())
    if highest >= length or lowest < (-length if negatives else 0):
        wrong = highest if highest >= length else lowest
        raise IndexError(f"index {wrong} is out of bounds for dimension {axis} with size {length}")
    indices = indices.to(table.device, torch.int64).reshape(-1)
    return indices % length if lowest < 0 else indices


def _gather(tiler: Tiler, call: Call, axis: int, indices: Array, negatives: bool) -> Any:
    table = call.args[0]
    if not tiler.view(table) or not _too_large(tiler, call, table, axis, indices):
        return NotImplemented
    flat = _checked(indices, table, axis, negatives)
    rows = tiler.empty(indexing.gathered_shape(table, axis, flat), table)
    indexing.gather(tiler, table, axis, flat, rows)
    return deliver(call, [rows.view(indexing.gathered_shape(table, axis, indices))])


def _index(tiler: Tiler, call: Call) -> Any:
    found = _only_index(*call.args)
    return _gather(tiler, call, *found, negatives=True) if found else NotImplemented


def _index_select(tiler: Tiler, call: Call) -> Any:
    table, dim, indices = call.args
    if not -table.ndim <= dim < table.ndim or indices.ndim > 1:
        return tiler.launch(call)
    return _gather(tiler, call, dim % table.ndim, indices.reshape(-1), negatives=False)


def _scatter(
    tiler: Tiler,
    table: Array,
    axis: int,
    flat: Array,
    values: Array,
    put: Callable[[Array, Array, Array], object],
) -> Array:
    rows = values.reshape(indexing.gathered_shape(table, axis, flat))
    indexing.scatter(tiler, table, axis, flat, rows, put)
    return table


def _index_put(tiler: Tiler, call: Call) -> Any:
    table, indices, values = call.args[:3]
    accumulate = named(call).get("accumulate", False)
    if not call.writes or not (found := _only_index(table, indices)):
        return NotImplemented
    axis, index = found
    if index.dtype == torch.bool and values.numel() == 1 and not accumulate:
        fits = index.shape == table.shape[axis : axis + index.ndim]
        if not fits or not tiler.must_tile([table, index]):
            return NotImplemented
        mask = index.to(table.device)[(..., *[None] * (table.ndim - axis - index.ndim))]
        return table.masked_fill_(mask, values.item())
    if not _too_large(tiler, call, table, axis, index):
        return NotImplemented
    shape = indexing.gathered_shape(table, axis, index)
    if broadcast([values.shape, shape]) != shape or values.dtype != table.dtype:
        return tiler.launch(call)

    def put(part: Array, local: Array, rows: Array) -> None:
        torch.ops.aten.index_put_(part, [*[None] * axis, local], rows, accumulate)

    flat = _checked(index, table, axis, negatives=True)
    return _scatter(tiler, table, axis, flat, values.to(table.device).expand(shape), put)


def _index_add(tiler: Tiler, call: Call) -> Any:
    table, dim, index, values = call.args
    if not -table.ndim <= dim < table.ndim or index.ndim != 1:
        return NotImplemented
    axis, alpha = dim % table.ndim, call.kwargs.get("alpha", 1)
    if values.shape != indexing.gathered_shape(table, axis, index) or values.dtype != table.dtype:
        return tiler.launch(call)
    if not _too_large(tiler, call, table, axis, index):
        return NotImplemented
    flat = _checked(index, table, axis, negatives=False)
    if outs(call):
        table = sized(outs(call)[0], tuple(table.shape)).copy_(table)
    elif not call.writes:
        table = tiler.copy(table)

    def put(part: Array, local: Array, rows: Array) -> None:
        part.index_add_(axis, local, rows, alpha=alpha)

    return _scatter(tiler, table, axis, flat, values, put)


def _embedding_backward(tiler: Tiler, call: Call) -> Any:
    gradient, indices, count, padding, scale_by_frequency = call.args
    size = count * gradient.shape[-1] * gradient.itemsize
    if scale_by_frequency or not tiler.must_tile([gradient, indices], size):
        return NotImplemented
    table = gradient.new_zeros(count, gradient.shape[-1])
    table.index_add_(0, indices.reshape(-1), gradient.reshape(-1, gradient.shape[-1]))
    if padding >= 0:
        table[padding] = 0
    return table


def _scatter_one_to_a_line(tiler: Tiler, call: Call) -> Any:
    """The scatter in the gradient of `max(dim)`, which is element-wise work in disguise."""
    table, dim, index, source = call.args[:4]
    if "reduce" in named(call) or outs(call) or not -table.ndim <= dim < table.ndim:
        return NotImplemented
    axis = dim % table.ndim
    line_ends = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    if not isinstance(source, torch.Tensor) or not index.shape == source.shape == line_ends:
        return NotImplemented
    fresh = 0 if call.writes else table.numel() * table.itemsize
    if source.dtype != table.dtype or not tiler.must_tile([table, index, source], fresh):
        return NotImplemented
    _checked(index, table, axis, negatives=False)
    table = table if call.writes else tiler.copy(table)
    places = torch.arange(table.shape[axis], device=table.device)
    places = places[(..., *[None] * (table.ndim - axis - 1))]

    def put(part: Array, places: Array, index: Array, source: Array) -> Array:
        return part.copy_(torch.where(places == index, source, part))

    arguments = (table, places, apart(tiler, index, table), apart(tiler, source, table))
    return elementwise(tiler, Call(call.name, put, arguments, writes=(0,)), 1 + table.itemsize)


RULES: dict[str, Rule] = {
    "index": _index,
    "index_select": _index_select,
    "_index_put_impl": _index_put,
    "index_add": _index_add,
    "embedding_dense_backward": _embedding_backward,
    "scatter": _scatter_one_to_a_line,
}
