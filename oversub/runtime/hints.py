"""`keep`, `prefetch` and `evict`: from a framework's array to the pager's addresses."""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from oversub._native import gpu

_Span = tuple[int, int]
# How to release each hold, by its span and its keeper. Several objects may keep the same memory.
_kept: dict[tuple[_Span, object], Callable[[], object]] = {}


def keep(array: object) -> None:
    span, owner = span_of(array), _owner_of(array)
    key: tuple[_Span, object] = (span, id(owner))
    if key in _kept:
        return
    gpu.keep(*span)
    try:
        _kept[key] = release = weakref.finalize(owner, _unkeep, key)
        release.atexit = False
    except TypeError:
        # What cannot be watched stays kept until it is evicted, or its allocation is freed.
        key = (span, object())
        _kept[key] = functools.partial(_unkeep, key)


def prefetch(array: object) -> None:
    gpu.prefetch(*span_of(array))


def evict(array: object) -> None:
    span = span_of(array)
    for (kept, _), release in _kept.copy().items():
        if kept == span:
            release()
    gpu.evict(*span)


def _unkeep(key: tuple[_Span, object]) -> None:
    if _kept.pop(key, None):
        gpu.unkeep(*key[0])


def _is_tensor(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _owner_of(array: Any) -> object:
    """What lives as long as the memory does, which a view need not."""
    if _is_tensor(array):
        return array.untyped_storage()
    base = getattr(array, "base", None)
    return array if base is None else base


def span_of(array: Any) -> tuple[int, int]:
    """The lowest address of a GPU array, and the bytes from there to its end."""
    # PyTorch refuses the array interface for tensors that need gradients.
    if _is_tensor(array) and array.is_cuda:
        itemsize = array.element_size()
        strides = [stride * itemsize for stride in array.stride()]
        return _span(array.data_ptr(), array.shape, strides, itemsize)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        kind = "tensor on the CPU" if _is_tensor(array) else type(array).__name__
        raise TypeError(f"expected an array on the GPU, such as CuPy's or PyTorch's, not a {kind}")
    itemsize = getattr(array, "itemsize", None) or int(interface["typestr"][2:])
    return _span(interface["data"][0], interface["shape"], interface.get("strides"), itemsize)


def _span(
    first: int, shape: Sequence[int], strides: Sequence[int] | None, itemsize: int
) -> tuple[int, int]:
    if 0 in shape:
        return first, 0
    if strides is None:
        return first, math.prod(shape) * itemsize
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return first + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + itemsize
