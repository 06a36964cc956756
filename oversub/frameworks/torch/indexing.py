"""Rules for PyTorch's gathers and scatters, by indices and by masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oversub.frameworks.torch.allocations import copies, is_too_large, size_of
from oversub.frameworks.torch.operator import checked_outs, deliver, named, operator_of, outs, sized
from oversub.outofcore import indexing, masks
from oversub.outofcore.call import Array, Call
from oversub.outofcore.elementwise import apart, elementwise
from oversub.outofcore.layout import Shape, at_origin, broadcast
from oversub.outofcore.tiler import Rule, Tiler

_INDEX_TYPES = (torch.int32, torch.int64)


class _Key(NamedTuple):
    """Index tensors for adjacent axes of a table."""

    table: Array
    axis: int  # the first of them
    indices: list[Array]

    @property
    def stop(self) -> int:
        return self.axis + (self.indices[0].ndim if self.is_mask else len(self.indices))

    @property
    def is_mask(self) -> bool:
        return bool(self.indices[0].dtype == torch.bool)

    def selected_shape(self) -> Shape | None:
        """For a mask, the most that it can be. None if the key is wrong, or has no rule."""
        shape, first = tuple(self.table.shape), self.indices[0]
        middle: Shape | None = None
        if self.is_mask:
            if len(self.indices) == 1 and first.shape == shape[self.axis : self.stop]:
                middle = (first.numel(),)
        elif all(index.dtype in _INDEX_TYPES for index in self.indices):
            middle = broadcast([tuple(index.shape) for index in self.indices])
        return None if middle is None else (*shape[: self.axis], *middle, *shape[self.stop :])

    def flat(self, negatives: bool) -> Array:
        """The indices as one vector, into the indexed axes merged."""
        flat = None
        for axis, index in enumerate(self.indices, self.axis):
            index = _checked(index, self.table, axis, negatives).view(index.shape)
            flat = index if flat is None else flat * self.table.shape[axis] + index
        assert flat is not None
        return flat.reshape(-1)


def _large_key(
    tiler: Tiler,
    table: Array,
    indices: list[Array | None],
    others: Sequence[Array] = (),
    fresh: int = 0,
) -> _Key | None:
    """None if the call fits with its `others` and `fresh` bytes, or if it is left to PyTorch."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or len(indices) > table.ndim or not tiler.view(table):
        return None
    key = _Key(table, min(given), list(given.values()))
    if max(given) - min(given) >= len(given):  # Then the indices' axes come first in the result.
        rest = [axis for axis in range(table.ndim) if axis not in given]
        key = _Key(table.permute(*given, *rest), 0, key.indices)
    shape = key.selected_shape()
    if shape is None or 0 in shape or not table.numel():
        return None
    # PyTorch turns a mask into an index for each of its axes.
    positions = 8 * key.indices[0].numel() * key.indices[0].ndim if key.is_mask else 0
    fresh += math.prod(shape) * table.itemsize + positions
    return key if tiler.must_tile([table, *key.indices, *others], fresh) else None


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


def _contiguous_copy(table: Array) -> Array:
    """As PyTorch's scatters return, so the program may go on to `view` it."""
    return table.new_empty(table.shape).copy_(table)


def _read(tiler: Tiler, key: _Key, negatives: bool) -> Array:
    if key.is_mask:
        return masks.select(tiler, key.table, key.indices[0].to(key.table.device), key.axis)
    flat, table = key.flat(negatives), indexing.merged(key.table, key.axis, key.stop)
    rows = tiler.empty(indexing.gathered_shape(table, key.axis, flat), table)
    indexing.gather(tiler, table, key.axis, flat, rows)
    return rows.view(key.selected_shape())


def _write(tiler: Tiler, key: _Key, values: Array, accumulate: bool, negatives: bool) -> None:
    values = values.to(key.table.device)
    if key.is_mask:
        mask = key.indices[0].to(values.device)
        if accumulate:
            values = _read(tiler, key, negatives).add_(values)
        if values.numel() == 1:
            spread = mask[(..., *[None] * (key.table.ndim - key.stop))]
            key.table.masked_fill_(apart(tiler, spread, key.table), values.item())
        else:
            masks.assign(tiler, key.table, mask, values, key.axis)
        return

    def put(part: Array, local: Array, rows: Array) -> None:
        torch.ops.aten.index_put_(part, [*[None] * key.axis, local], rows, accumulate)

    flat, values = key.flat(negatives), values.expand(key.selected_shape())
    with indexing.merged_for_writing(tiler, key.table, key.axis, key.stop) as table:
        _scatter(tiler, table, key.axis, flat, values, put)


def _index(tiler: Tiler, call: Call) -> Any:
    key = _large_key(tiler, *call.args)
    return deliver(call, [_read(tiler, key, negatives=True)]) if key else NotImplemented


def _index_select(tiler: Tiler, call: Call) -> Any:
    table, dim, indices = call.args
    if not -table.ndim <= dim < table.ndim or indices.ndim > 1 or indices.dtype == torch.bool:
        return tiler.launch(call)
    key = _large_key(tiler, table, [*[None] * (dim % table.ndim), indices.reshape(-1)])
    return deliver(call, [_read(tiler, key, negatives=False)]) if key else NotImplemented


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
    if not call.writes or not (key := _large_key(tiler, table, indices, [values])):
        return NotImplemented
    shape = key.selected_shape()
    assert shape is not None
    fits = key.is_mask or broadcast([values.shape, shape]) == shape
    if not fits or values.dtype != table.dtype:
        return tiler.launch(call)
    _write(tiler, key, values, named(call).get("accumulate", False), negatives=True)
    return table


def _index_copy(tiler: Tiler, call: Call) -> Any:
    """And index_fill, which takes one value for all the rows, and indices from the end."""
    table, dim, index, values = call.args
    operator = operator_of(call)
    fills = operator.family == "index_fill"
    if not -table.ndim <= dim < table.ndim or index.ndim > 1 or index.dtype != torch.int64:
        return tiler.launch(call)
    indices = [*[None] * (dim % table.ndim), index.reshape(-1)]
    copy = 0 if call.writes else size_of(table)
    if not (key := _large_key(tiler, table, indices, call.arrays(torch.Tensor), copy)):
        return NotImplemented
    if fills:
        values = table.new_empty(()).fill_(values)
    elif (values.shape, values.dtype) != (key.selected_shape(), table.dtype):
        return tiler.launch(call)
    key = key if operator.in_place else key._replace(table=_contiguous_copy(table))
    _write(tiler, key, values, accumulate=False, negatives=fills)
    return deliver(call, [key.table])


def _masked_select(tiler: Tiler, call: Call) -> Any:
    x, mask = call.args
    if mask.dtype != torch.bool or broadcast([x.shape, mask.shape]) is None:
        return tiler.launch(call)
    x, mask = torch.broadcast_tensors(x, mask)
    key = _large_key(tiler, x, [mask])
    return deliver(call, [_read(tiler, key, negatives=False)]) if key else NotImplemented


def _masked_scatter(tiler: Tiler, call: Call) -> Any:
    x, mask, source = call.args
    fits = broadcast([x.shape, mask.shape]) == x.shape
    if not fits or (mask.dtype, source.dtype) != (torch.bool, x.dtype):
        return tiler.launch(call)
    if not (key := _large_key(tiler, x, [mask.expand(x.shape)], [source])):
        return NotImplemented
    if (count := int(key.indices[0].count_nonzero())) > source.numel():
        raise RuntimeError(f"masked_scatter_: the mask selects {count} of {source.numel()} values")
    _write(tiler, key, source.reshape(-1)[:count], accumulate=False, negatives=False)
    return x


def _nonzero(tiler: Tiler, call: Call) -> Any:
    x = call.args[0]
    if not x.numel() or not x.ndim or not is_too_large(tiler, call, copies(1, 8 * x.ndim)):
        return NotImplemented
    columns = masks.nonzero(tiler, x).T.contiguous()  # as PyTorch lays them out
    return deliver(call, [columns.as_strided(columns.shape[::-1], (1, columns.shape[1]))])


def _key_along(tiler: Tiler, call: Call) -> _Key | None:
    """The index of a gather or a scatter, with the positions that it implies on the other axes."""
    table, dim, index = call.args[:3]
    if index.ndim != table.ndim or not -table.ndim <= dim < table.ndim or index.dtype == torch.bool:
        return None
    arrays = call.arrays(torch.Tensor)
    copy = 0 if call.writes or operator_of(call).family == "gather" else size_of(table)
    if not tiler.must_tile(arrays, copy + index.numel() * table.itemsize):
        return None
    indices = [
        index
        if axis == dim % table.ndim
        else tiler.arange(length, table).view(-1, *[1] * (table.ndim - axis - 1))
        for axis, length in enumerate(index.shape)
    ]
    return _large_key(tiler, table, indices, arrays, copy)


def _gather_along_long_axis(tiler: Tiler, call: Call) -> Any:
    key = _key_along(tiler, call)
    return deliver(call, [_read(tiler, key, negatives=False)]) if key else NotImplemented


def _scatter_along_long_axis(tiler: Tiler, call: Call) -> Any:
    table, _, index, source = call.args[:4]
    if "reduce" in named(call) or not (key := _key_along(tiler, call)):
        return NotImplemented
    if not isinstance(source, torch.Tensor):
        source = table.new_full((), source).expand(index.shape)
    source = source[at_origin(index.shape[: source.ndim])]
    if (source.shape, source.dtype) != (index.shape, table.dtype):
        return tiler.launch(call)
    operator = operator_of(call)
    key = key if operator.in_place else key._replace(table=_contiguous_copy(table))
    _write(tiler, key, source, accumulate=operator.family == "scatter_add", negatives=False)
    return deliver(call, [key.table])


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
        table = sized(checked_outs(call, [table])[0], tuple(table.shape)).copy_(table)
    elif not call.writes:
        table = _contiguous_copy(table)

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
    fresh = 0 if call.writes else size_of(table)
    if source.dtype != table.dtype or not tiler.must_tile([table, index, source], fresh):
        return NotImplemented
    _checked(index, table, axis, negatives=False)
    table = table if call.writes else _contiguous_copy(table)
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
    "index_copy": _index_copy,
    "index_fill": _index_copy,
    "masked_select": _masked_select,
    "masked_scatter": _masked_scatter,
    "nonzero": _nonzero,
}
# For calls that cannot be cut along their independent dimensions.
LAST_RESORTS: dict[str, Rule] = {
    "gather": _gather_along_long_axis,
    "scatter": _scatter_along_long_axis,
    "scatter_add": _scatter_along_long_axis,
}
