"""Rules for losses, which are computed for each sample or element and then reduced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from oversub.frameworks.torch.allocations import copies, is_too_large
from oversub.frameworks.torch.operator import (
    Arguments,
    as_list,
    deliver,
    with_arguments,
    with_defaults,
)
from oversub.frameworks.torch.signatures import Independent, Signature
from oversub.outofcore.call import Array, Call
from oversub.outofcore.dimensions import Tile
from oversub.outofcore.tiler import Rule, Tiler

_NONE, _MEAN = 0, 1  # of the argument `reduction`


def _forward(text: str, weighted: bool = False) -> Rule:
    """Tiles give unreduced losses, since a tile's sum could overflow in half precision."""
    unreduced = Independent(text, copies(1))

    def rule(tiler: Tiler, call: Call) -> Any:
        arguments = with_defaults(call)
        if arguments["reduction"] == _NONE:
            return unreduced(tiler, call)
        if not is_too_large(tiler, call, unreduced.allocated):
            return NotImplemented
        each = with_arguments(call, {"reduction": _NONE})
        losses, *others = as_list(tiler.handle(each, unreduced))
        wide = tiler.widened(losses.dtype)
        total, count = losses.sum(dtype=wide), losses.numel()
        if weighted:
            count = _total_weight(arguments, wide)
            others = [count.to(losses.dtype)]
        loss = total / count if arguments["reduction"] == _MEAN else total
        return deliver(call, [loss.to(losses.dtype), *others])

    return rule


def _total_weight(arguments: Arguments, dtype: Any) -> Array:
    target, weight = arguments["target"].long(), arguments["weight"]
    counted = target != arguments["ignore_index"]
    return (counted if weight is None else weight[target * counted].where(counted, 0)).sum(
        dtype=dtype
    )


def _backward(text: str) -> Callable[[Arguments], Signature]:
    """For a kernel that takes a mean to be over its own input, and so over a tile."""

    def signature(whole: Arguments) -> Signature:
        def rescale(_: Tile, part: Arguments) -> Arguments:
            share = part["self"].numel() / whole["self"].numel()
            return {"grad_output": part["grad_output"] * share}

        return Signature(text, before=rescale) if whole["reduction"] == _MEAN else Signature(text)

    return signature


_OF_ELEMENTS = ("mse_loss", "huber_loss", "smooth_l1_loss", "binary_cross_entropy")

RULES: dict[str, Rule] = {
    **dict.fromkeys(_OF_ELEMENTS, _forward("?*, ?* -> * | *, *, ?* -> *")),
    **{
        f"{family}_backward": Independent(_backward("?*, ?*, ?* -> * | ?*, *, *, ?* -> *"))
        for family in _OF_ELEMENTS
    },
    "multi_margin_loss": _forward("*., *, -> *"),
    "multi_margin_loss_backward": Independent(_backward("?*, *., *, -> *")),
    "multilabel_margin_loss_forward": _forward("*., *. -> *, *"),
    "multilabel_margin_loss_backward": Independent(_backward("?*, *., *., *. -> *")),
    "nll_loss_forward": _forward("*., *, -> *, ", weighted=True),
    "nll_loss_backward": Independent("?*, *., *, , -> *", copies(1)),
    "nll_loss2d_forward": _forward("n.hw, nhw, -> nhw, ", weighted=True),
    "nll_loss2d_backward": Independent("?nhw, n.hw, nhw, , -> n.hw", copies(1)),
}
