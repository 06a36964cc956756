"""What the rules need to know of a PyTorch operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import Shape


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


def outs(call: Call) -> list[Array]:
    return [call.kwargs[name] for name in operator_of(call).outs]


def sized(out: Array, shape: Shape) -> Array:
    return out if tuple(out.shape) == shape else out.resize_(shape)


def deliver(call: Call, results: Sequence[Array]) -> Any:
    """Returns the results as the operator would, through its `out` arguments if it has any."""
    if targets := outs(call):
        pairs = zip(targets, results, strict=True)
        results = [sized(out, tuple(result.shape)).copy_(result) for out, result in pairs]
    return results[0] if len(results) == 1 else tuple(results)
