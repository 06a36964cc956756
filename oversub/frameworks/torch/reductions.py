"""Rules for PyTorch's reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from oversub.frameworks.torch.operator import deliver, named, operator_of
from oversub.outofcore import reductions
from oversub.outofcore.call import Array, Call
from oversub.outofcore.reductions import Axes
from oversub.outofcore.tiler import Rule, Tiler

# Given the tiler, the tensor, the axes, the first result's type and the arguments by name.
Reduction = Callable[[Tiler, Array, Axes, Any, dict[str, Any]], list[Array]]


def _rule(reduction: Reduction) -> Rule:
    def rule(tiler: Tiler, call: Call) -> Any:
        arguments = named(call)
        x, dim = call.args[0], arguments.get("dim")
        if "other" in arguments or not x.numel() or not x.ndim:
            return NotImplemented
        if dim == [] and operator_of(call).family in ("any", "all"):
            return NotImplemented  # these two take it to mean no axis, and the rest every axis
        axes = reductions.normalized_axes(None if dim == [] else dim, x.ndim)
        if axes is None:
            return tiler.launch(call)
        shape = reductions.reduced_shape(tuple(x.shape), axes, arguments.get("keepdim", False))
        if not tiler.must_tile([x], _converted_size(call, x) + 16 * math.prod(shape)):
            return NotImplemented

        spares = {name: call.kwargs[name].new_empty(0) for name in operator_of(call).outs}
        probe = replace(call, args=(tiler.corner(x), *call.args[1:]), kwargs=call.kwargs | spares)
        samples = tiler.launch(probe)
        samples = samples if isinstance(samples, tuple) else (samples,)
        results = reduction(tiler, x, axes, samples[0].dtype, arguments)
        pairs = zip(results, samples, strict=False)
        return deliver(call, [result.reshape(shape).to(like.dtype) for result, like in pairs])

    return rule


def _converted_size(call: Call, x: Array) -> int:
    """Bytes of the copy that PyTorch reduces in place of `x`, if it makes one."""
    family, dtype = operator_of(call).family, call.kwargs.get("dtype")
    if family in ("sum", "nansum", "prod", "mean", "linalg_vector_norm"):
        dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
        return 0 if dtype == x.dtype else int(x.numel() * dtype.itemsize)
    if family == "count_nonzero":
        return int(9 * x.numel())
    flattens = named(call).get("dim") is None and not x.is_contiguous()
    return int(x.numel() * x.itemsize) if flattens else 0


def _sum(tiler: Tiler, x: Array, axes: Axes, dtype: Any, _: Any) -> list[Array]:
    return [reductions.total(tiler, x, axes, dtype)]


def _nansum(tiler: Tiler, x: Array, axes: Axes, dtype: Any, _: Any) -> list[Array]:
    return [reductions.total(tiler, x, axes, dtype, skip_nan=True)]


def _mean(tiler: Tiler, x: Array, axes: Axes, dtype: Any, _: Any) -> list[Array]:
    return [reductions.mean(tiler, x, axes, dtype)]


def _prod(tiler: Tiler, x: Array, axes: Axes, dtype: Any, _: Any) -> list[Array]:
    def product(part: Array) -> Array:
        for axis in axes:
            if part.shape[axis] > 1:
                part = part.prod(axis, keepdim=True, dtype=tiler.widened(dtype))
        return part.to(tiler.widened(dtype))

    return [reductions.fold(tiler, x, axes, product, product, scratch=16)]


def _count_nonzero(tiler: Tiler, x: Array, axes: Axes, *_: Any) -> list[Array]:
    def add_up(part: Array) -> Array:
        return part.sum(axes, keepdim=True)

    return [reductions.fold(tiler, x, axes, lambda tile: add_up(tile != 0), add_up, scratch=9)]


def _norm(tiler: Tiler, x: Array, axes: Axes, dtype: Any, arguments: Any) -> list[Array]:
    order = arguments.get("ord", 2)
    if order == 0:
        return _count_nonzero(tiler, x, axes)
    wide = torch.promote_types(tiler.widened(dtype), x.dtype)

    def norm(part: Array) -> Array:
        return torch.linalg.vector_norm(part, order, axes, keepdim=True)

    return [reductions.fold(tiler, x, axes, lambda tile: norm(tile.to(wide)), norm, scratch=8)]


def _each_of(*functions: Callable[..., Array]) -> Reduction:
    return lambda tiler, x, axes, *_: [reductions.extreme(tiler, x, axes, f) for f in functions]


def _extreme(largest: bool, index_only: bool) -> Reduction:
    def reduction(tiler: Tiler, x: Array, axes: Axes, _: Any, arguments: Any) -> list[Array]:
        whole = arguments.get("dim") is None
        if whole and not index_only:
            return [reductions.extreme(tiler, x, axes, torch.amax if largest else torch.amin)]
        x = x.view(torch.uint8) if x.dtype == torch.bool else x  # argmax takes no booleans
        value, index = reductions.arg_extreme(tiler, x, None if whole else axes[0], largest)
        return [index] if index_only else [value, index]

    return reduction


def _variance(root: bool) -> Reduction:
    def reduction(tiler: Tiler, x: Array, axes: Axes, _: Any, arguments: Any) -> list[Array]:
        correction = arguments.get("correction")
        ddof = 1 if correction is None else correction
        variance, mean = reductions.variance(tiler, x, axes, x.dtype, ddof)
        return [variance.sqrt() if root else variance, mean]

    return reduction


RULES = {
    family: _rule(reduction)
    for family, reduction in {
        "sum": _sum,
        "nansum": _nansum,
        "mean": _mean,
        "prod": _prod,
        "count_nonzero": _count_nonzero,
        "linalg_vector_norm": _norm,
        "amax": _each_of(torch.amax),
        "amin": _each_of(torch.amin),
        "aminmax": _each_of(torch.amin, torch.amax),
        "any": _each_of(torch.any),
        "all": _each_of(torch.all),
        "max": _extreme(largest=True, index_only=False),
        "min": _extreme(largest=False, index_only=False),
        "argmax": _extreme(largest=True, index_only=True),
        "argmin": _extreme(largest=False, index_only=True),
        "var": _variance(root=False),
        "var_mean": _variance(root=False),
        "std": _variance(root=True),
        "std_mean": _variance(root=True),
    }.items()
}
