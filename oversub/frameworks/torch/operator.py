"""What the rules need to know of a PyTorch operator."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import Shape

Arguments = dict[str, Any]

# They copy their result into an `out` of any type.
_CONVERTING = {"histc", "_fft_c2c", "_fft_c2r", "_fft_r2c"}


class Operator:
    def __init__(self, overload: Any) -> None:
        self.overload = overload
        self.name = f"{overload.namespace}::{overload._opname}"
        # One name for add, add_ and add.out.
        self.family = overload._opname.removesuffix("_") if overload.namespace == "aten" else ""
        arguments = overload._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.outs = [argument.name for argument in arguments if argument.is_out]
        self.writes = tuple(
            argument.name if argument.kwarg_only else position
            for position, argument in enumerate(arguments)
            if argument.alias_info and argument.alias_info.is_write
        )
        self._tensors = [
            (position, argument.name)
            for position, argument in enumerate(arguments)
            if str(argument.type) in ("Tensor", "Optional[Tensor]")
        ]
        self.operands = [name for _, name in self._tensors if name not in self.outs]
        self.defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
        returns = overload._schema.returns
        self.in_place = not self.outs and any(result.alias_info for result in returns)

    def has_numbers_for_tensors(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        for position, name in self._tensors:
            value = args[position] if position < len(args) else kwargs.get(name)
            if value is not None and not isinstance(value, torch.Tensor):
                return True
        return False


def operator_of(call: Call) -> Operator:
    operator: Operator = call.function.operator  # type: ignore[attr-defined]
    return operator


def named(call: Call) -> dict[str, Any]:
    """The arguments by name. Those left at their defaults may be missing."""
    return dict(zip(operator_of(call).names, call.args, strict=False)) | call.kwargs


def with_defaults(call: Call) -> Arguments:
    return operator_of(call).defaults | named(call)


def with_arguments(call: Call, changes: Arguments) -> Call:
    """The same call with some arguments changed, and with new, empty `out` tensors."""
    operator = operator_of(call)
    positions = dict(zip(operator.names, call.args, strict=False))
    args = tuple(changes.get(name, value) for name, value in positions.items())
    keywords = {name: value for name, value in changes.items() if name not in positions}
    spares = {name: call.kwargs[name].new_empty(0) for name in operator.outs}
    return replace(call, args=args, kwargs=call.kwargs | keywords | spares)


def as_list(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple) else [returned]


def outs(call: Call) -> list[Array]:
    return [call.kwargs[name] for name in operator_of(call).outs]


def sized(out: Array, shape: Shape) -> Array:
    return out if tuple(out.shape) == shape else out.resize_(shape)


def checked_outs(call: Call, results: Sequence[Array]) -> list[Array]:
    """The `out` arguments, once it is sure that the operator would put these results in them."""
    if operator_of(call).family not in _CONVERTING:
        for out, result in zip(outs(call), results, strict=False):
            for kind in "dtype", "device":
                if (given := getattr(out, kind)) != (needed := getattr(result, kind)):
                    raise RuntimeError(
                        f"Expected out tensor to have {kind} {needed}, but got {given} instead"
                    )
    return outs(call)


def deliver(call: Call, results: Sequence[Array]) -> Any:
    """Returns the results as the operator would, through its `out` arguments if it has any."""
    if targets := checked_outs(call, results):
        results = [_fill(out, result) for out, result in zip(targets, results, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def _fill(out: Array, result: Array) -> Array:
    alike = (out.dtype, out.device) == (result.dtype, result.device)
    if alike and not out.untyped_storage().nbytes():
        return out.set_(result)  # It has no memory that a view could see, so no copy is needed.
    if out.shape != result.shape:  # Then the operator chooses the layout.
        strides = torch.empty_like(result, device="meta").stride()
        out.resize_(result.shape).as_strided_(result.shape, strides)
    return out.copy_(result)
