"""Rules for CuPy's reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import cupy

from oversub.outofcore import reductions
from oversub.outofcore.call import Array, Call
from oversub.outofcore.reductions import Axes
from oversub.outofcore.tiler import Rule, Tiler

# Given the tiler, the array, the axes, the result's type and the arguments by name.
Reduction = Callable[[Tiler, Array, Axes, Any, dict[str, Any]], Array]


def _reduce(
    tiler: Tiler, call: Call, position: int, names: list[str], reduction: Reduction | None
) -> Any:
    """The array is argument `position`, and `names` are the parameters that follow it."""
    x = call.args[position]
    arguments = dict(zip(names, call.args[position + 1 :], strict=False)) | call.kwargs
    call.writes = (position + 1 + names.index("out"), "out")
    if not reduction or not isinstance(x, cupy.ndarray) or not x.size or not x.ndim:
        return NotImplemented
    axes = reductions.normalized_axes(arguments.get("axis"), x.ndim)
    if axes is None:
        return tiler.launch(call)  # for CuPy's own error
    out = arguments.get("out")
    shape = reductions.reduced_shape(x.shape, axes, bool(arguments.get("keepdims")))
    if not axes or not tiler.must_tile([x], 16 * math.prod(shape)):
        return NotImplemented
    if out is not None and out.shape != shape:
        return tiler.launch(call)

    corner = (*call.args[:position], tiler.corner(x))
    dtype = tiler.launch(Call(call.name, call.function, corner, arguments | {"out": None})).dtype
    result = reduction(tiler, x, axes, dtype, arguments)
    if result is NotImplemented:
        return result
    if out is None:
        return tiler.cast(result.reshape(shape), dtype)
    out[...] = result.reshape(shape)
    return out


def _sum(tiler: Tiler, x: Array, axes: Axes, dtype: Any, _: Any) -> Array:
    return reductions.total(tiler, x, axes, dtype)


def _nansum(tiler: Tiler, x: Array, axes: Axes, dtype: Any, _: Any) -> Array:
    return reductions.total(tiler, x, axes, dtype, skip_nan=True)


def _mean(tiler: Tiler, x: Array, axes: Axes, dtype: Any, _: Any) -> Array:
    return reductions.mean(tiler, x, axes, dtype if dtype.kind not in "biu" else cupy.dtype(float))


def _product(first: Callable[..., Array]) -> Reduction:
    def reduction(tiler: Tiler, x: Array, axes: Axes, dtype: Any, _: Any) -> Array:
        options = {"axis": axes, "keepdims": True, "dtype": tiler.widened(dtype)}
        each, then = functools.partial(first, **options), functools.partial(cupy.prod, **options)
        return reductions.fold(tiler, x, axes, each, then, scratch=0)

    return reduction


def _count_nonzero(tiler: Tiler, x: Array, axes: Axes, *_: Any) -> Array:
    add_up = functools.partial(cupy.sum, axis=axes, keepdims=True)
    return reductions.fold(tiler, x, axes, lambda tile: add_up(tile != 0), add_up, scratch=1)


def _repeated(function: Callable[..., Array]) -> Reduction:
    return lambda tiler, x, axes, *_: reductions.extreme(tiler, x, axes, function)


def _range(tiler: Tiler, x: Array, axes: Axes, *_: Any) -> Array:
    largest, least = (reductions.extreme(tiler, x, axes, f) for f in (cupy.amax, cupy.amin))
    return largest - least


def _index_of(largest: bool) -> Reduction:
    def reduction(tiler: Tiler, x: Array, axes: Axes, *_: Any) -> Array:
        if 1 < len(axes) < x.ndim:
            return NotImplemented
        return reductions.arg_extreme(tiler, x, axes[0] if len(axes) == 1 else None, largest)[1]

    return reduction


def _variance(root: bool) -> Reduction:
    def reduction(tiler: Tiler, x: Array, axes: Axes, dtype: Any, arguments: Any) -> Array:
        dtype = cupy.result_type(x.dtype, dtype, cupy.float32)
        variance, _ = reductions.variance(tiler, x, axes, dtype, arguments.get("ddof", 0))
        return cupy.sqrt(variance) if root else variance

    return reduction


def _method(parameters: str, reduction: Reduction) -> Rule:
    return lambda tiler, call: _reduce(tiler, call, 0, parameters.split(), reduction)


METHODS = {
    "sum": _method("axis dtype out keepdims", _sum),
    "prod": _method("axis dtype out keepdims", _product(cupy.prod)),
    "mean": _method("axis dtype out keepdims", _mean),
    "var": _method("axis dtype out ddof keepdims", _variance(root=False)),
    "std": _method("axis dtype out ddof keepdims", _variance(root=True)),
    "max": _method("axis out keepdims", _repeated(cupy.amax)),
    "min": _method("axis out keepdims", _repeated(cupy.amin)),
    "ptp": _method("axis out keepdims", _range),
    "any": _method("axis out keepdims", _repeated(cupy.any)),
    "all": _method("axis out keepdims", _repeated(cupy.all)),
    "argmax": _method("axis out dtype keepdims", _index_of(largest=True)),
    "argmin": _method("axis out dtype keepdims", _index_of(largest=False)),
}

# Reductions that are reached through no method.
_KERNELS: dict[str, Reduction] = {
    "cupy_count_nonzero": _count_nonzero,
    **{f"cupy_nansum{form}": _nansum for form in ("", "_with_dtype", "_complex_dtype")},
    **{
        f"cupy_nanprod{form}": _product(cupy.nanprod)
        for form in ("", "_with_dtype", "_complex_dtype")
    },
}


def builtin_kernel(tiler: Tiler, call: Call) -> Any:
    kernel = call.args[0]
    call.name = kernel.name
    reduction = _repeated(kernel) if kernel.name in ("cupy_nanmax", "cupy_nanmin") else None
    names = ["axis", "dtype", "out", "keepdims"]
    return _reduce(tiler, call, 1, names, reduction or _KERNELS.get(kernel.name))
