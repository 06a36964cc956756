"""Estimates of the bytes that an operator allocates, for its results and its workspace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from oversub.frameworks.torch.operator import as_list, operator_of
from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import Shape
from oversub.outofcore.tiler import Tiler

Estimate = Callable[[Call], int]


def is_too_large(tiler: Tiler, call: Call, allocated: Estimate, rereads: bool = False) -> bool:
    """An operator that `rereads` its operands many times needs them all on the GPU."""
    arrays, fresh = call.arrays(torch.Tensor), allocated(call)
    # The estimate is a bound, about twice what is usual.
    return tiler.must_tile(arrays, fresh) or (rereads and tiler.exceeds_device(arrays, fresh // 2))


def size_of(tensor: Array) -> int:
    return int(tensor.numel() * tensor.itemsize)


def copies(count: int = 2, per_element: int = 0) -> Estimate:
    """So many copies of each input, and so many bytes more for each of its elements."""
    return lambda call: sum(
        x.numel() * (count * x.itemsize + per_element) for x in call.inputs(torch.Tensor)
    )


# A segmented sort holds keys, indices and the numbers of segments, each twice.
TO_SORT = copies(3, per_element=32)
# A contiguous copy, a complex result and cuFFT's workspace.
TO_TRANSFORM = copies(5)


def to_scan(call: Call) -> int:
    """The result, and the input converted to its type."""
    x = call.args[0]
    dtype = x.dtype if x.is_floating_point() or x.is_complex() else torch.int64
    dtype = call.kwargs.get("dtype") or dtype
    return int(x.numel() * dtype.itemsize * ((not operator_of(call).in_place) + (dtype != x.dtype)))


def resized(count: int = 1) -> Estimate:
    """So many copies of the inputs and of the results, whose sizes a meta kernel gives."""
    inputs = copies(count)

    def estimate(call: Call) -> int:
        keywords = tuple((name, _described(value)) for name, value in call.kwargs.items())
        results = _size_of_results(operator_of(call).overload, _described(call.args), keywords)
        return inputs(call) + count * results

    return estimate


class _Described(NamedTuple):
    shape: Shape
    dtype: Any


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Described(tuple(value.shape), value.dtype)
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, _Described):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return list(map(_on_meta, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=1024)  # Meta kernels that are written in Python take up to 1 ms.
def _size_of_results(overload: Any, args: tuple[Any, ...], keywords: tuple[Any, ...]) -> int:
    try:
        results = overload(*_on_meta(args), **{name: _on_meta(value) for name, value in keywords})
    except Exception:  # There is no meta kernel, or a mistake that the real one will report.
        return 0
    return sum(size_of(x) for x in as_list(results) if isinstance(x, torch.Tensor))
