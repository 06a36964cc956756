"""Watches PyTorch's functions and methods from C, for the call that first passes the budgets.

Such a call is refused its allocation, and is made again with every operator intercepted. One that
cannot be repeated is intercepted from its start, if its operands are large. If a launch proves too
large all the same, the call raises PyTorch's error.
"""

from __future__ import annotations

import math
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._C import DisableTorchFunction

from oversub._native import interception
from oversub.frameworks.torch.dispatch import hide_from_dynamo
from oversub.frameworks.torch.purity import ATTENTION, purity_of
from oversub.frameworks.torch.tiler import TorchTiler

# One launch of a call is taken to name at most so many times the call's largest tensor.
_MOST_COPIES = 8
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def watch(tiler: TorchTiler) -> None:
    def may_exceed_memory(function: Any, *arguments: Any) -> bool:
        with DisableTorchFunction():
            if function.__name__ == ATTENTION:
                largest = _size_of_scores(tiler.device_type, *arguments)
            else:
                largest = _largest_size(tiler.device_type, arguments)
        # A size is symbolic while a graph is traced. The capacity is 0 before any allocation.
        return type(largest) is int and 0 < tiler.pager.capacity() < _MOST_COPIES * largest

    def refusal(function: Any, need: int) -> Exception:
        is_graph = isinstance(function, types.FunctionType)
        name = "a kernel that torch.compile has fused" if is_graph else function.__name__
        return tiler.refusal(name, need)

    for callback in purity_of, may_exceed_memory, refusal:
        hide_from_dynamo(callback)
    interception.watch(_entry_points(), purity_of, may_exceed_memory, _MOST_COPIES, refusal)
    _count_calls("_push_saved_tensors_default_hooks", 1)
    _count_calls("_pop_saved_tensors_default_hooks", -1)
    # Setting an attribute is what makes Python fill the slots of a class and its subclasses anew.
    for name in "__getitem__", "__setitem__":
        if name not in vars(torch.Tensor):
            setattr(torch.Tensor, name, getattr(torch._C.TensorBase, name))
            delattr(torch.Tensor, name)


def _count_calls(name: str, hooks: int) -> None:
    original = getattr(torch._C._autograd, name)

    def counted(*args: Any) -> None:
        original(*args)
        interception.count_saved_tensor_hooks(hooks)

    hide_from_dynamo(counted)
    setattr(torch._C._autograd, name, counted)


def _entry_points() -> Iterator[Any]:
    core = torch._C
    for owner in core._VariableFunctions, core._nn, core._linalg, core._fft, core._special:
        for name in set(dir(owner)).difference(dir(object)):
            if isinstance(function := getattr(owner, name), types.BuiltinFunctionType):
                yield function
    for method in vars(core.TensorBase).values():
        if isinstance(method, types.MethodDescriptorType):
            yield method
    yield core.TensorBase.__getitem__
    yield core.TensorBase.__setitem__


def _largest_size(device_type: str, values: Iterable[Any]) -> int:
    """Lists are left out: they are long, and the operators that take them allocate first."""
    largest = 0
    for value in values:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            size = value.numel() * value.itemsize
            if type(size) is int and size > largest and value.device.type == device_type:
                largest = size
        elif kind is tuple or kind is dict:
            inner = value.values() if kind is dict else value
            largest = max(largest, _largest_size(device_type, inner))
    return largest


def _size_of_scores(
    device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
) -> Any:
    """Attention makes them all, in at least single precision, if no fused kernel applies."""
    keywords = kwargs or {}
    query: Any = args[0] if args else keywords.get("query")
    key: Any = args[1] if len(args) > 1 else keywords.get("key")
    for x in query, key:
        if type(x) not in _PLAIN_TYPES or x.is_nested or x.ndim < 2:
            return 0
    if query.device.type != device_type:
        return 0
    return math.prod(query.shape[:-1]) * key.shape[-2] * max(query.itemsize, 4)
