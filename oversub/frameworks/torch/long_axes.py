"""Rules for work along an axis that may itself be too long for a tile: scans, sorts and FFTs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from oversub.frameworks.torch.allocations import (
    TO_SORT,
    TO_TRANSFORM,
    copies,
    is_too_large,
    to_scan,
)
from oversub.frameworks.torch.operator import (
    deliver,
    operator_of,
    outs,
    sized,
    with_arguments,
    with_defaults,
)
from oversub.outofcore import fourier, histograms, lines, scans, sorting, unique
from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import axis_index
from oversub.outofcore.tiler import Rule, Tiler


@dataclass(frozen=True)
class _Rereading:
    """The rule for an operator that goes through its data many times, so that must fit the GPU."""

    rule: Rule
    rereads: bool = True

    def __call__(self, tiler: Tiler, call: Call) -> Any:
        return self.rule(tiler, call)


def _sample(tiler: Tiler, call: Call, **changes: Any) -> Any:
    """The result for a corner of the input, which raises PyTorch's own error for a wrong type."""
    corner = {operator_of(call).names[0]: tiler.corner(call.args[0]).clone()}
    return tiler.launch(with_arguments(call, corner | changes))


def _has_long_lines(tiler: Tiler, x: Array, axes: Sequence[int], cost: int) -> bool:
    """Short ones are better left to the operator's own kernel, a batch at a time."""
    length = math.prod(x.shape[axis] for axis in axes)
    return length > lines.longest(tiler, cost) or lines.is_scattered(tiler, x, axes)


def _scan(accumulate: Callable[..., Array], combine: Callable[[Array, Array], Array]) -> Rule:
    def rule(tiler: Tiler, call: Call) -> Any:
        x, in_place = call.args[0], operator_of(call).in_place
        axis = axis_index(call.args[1], x.ndim)
        if axis is None or not x.numel() or not is_too_large(tiler, call, to_scan):
            return NotImplemented
        if not _has_long_lines(tiler, x, [axis], x.itemsize + to_scan(call) // x.numel()):
            return NotImplemented
        sample, shape = _sample(tiler, call), tuple(x.shape)
        if call.writes:
            out = x if in_place else sized(outs(call)[0], shape)
        else:
            out = tiler.empty(shape, sample)
        scans.scan(tiler, x, axis, out, accumulate, combine)
        return out

    return rule


def _sort(tiler: Tiler, call: Call) -> Any:
    """Both sort and topk."""
    x, arguments = call.args[0], with_defaults(call)
    axis, k = axis_index(arguments["dim"], x.ndim), arguments.get("k")
    if axis is None or not x.numel() or not is_too_large(tiler, call, TO_SORT, rereads=k is None):
        return NotImplemented
    if not _has_long_lines(tiler, x, [axis], sorting.bytes_per_element(x)):
        return NotImplemented
    if k is None:
        results = [tiler.empty(x.shape, part, keep_order=True) for part in _sample(tiler, call)]
        sorting.sort(tiler, x, axis, results[0], results[1], arguments["descending"])
    elif 0 <= k <= x.shape[axis]:
        shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
        results = [tiler.empty(shape, part) for part in _sample(tiler, call, k=1)]
        sorting.top_k(tiler, x, axis, results[0], results[1], arguments["largest"])
    else:
        return tiler.launch(call)
    return deliver(call, results)


def _median(tiler: Tiler, call: Call) -> Any:
    """Of all elements. A sort puts NaNs last."""
    x = call.args[0]
    if len(call.args) > 1 or not x.numel() or not is_too_large(tiler, call, TO_SORT):
        return NotImplemented
    _sample(tiler, call)
    ordered = tiler.empty((x.numel(),), x)
    sorting.sort(tiler, x.reshape(-1), 0, ordered)
    numbers = x.numel() - int(x.isnan().count_nonzero()) if ordered[-1].isnan() else x.numel()
    spoilt = numbers < x.numel() and operator_of(call).family == "median"
    return deliver(call, [ordered[-1 if spoilt else (numbers - 1) // 2].clone()])


def _unique(tiler: Tiler, call: Call) -> Any:
    x, arguments = call.args[0], with_defaults(call)
    if not x.numel() or not is_too_large(tiler, call, TO_SORT):
        return NotImplemented
    inverse, counts = arguments["return_inverse"], arguments.get("return_counts", False)
    samples, found = _sample(tiler, call), unique.unique(tiler, x, inverse=inverse, counts=counts)
    parts = zip((found.values, found.inverse, found.counts), samples, strict=False)
    return tuple(sample.new_empty(0) if part is None else part for part, sample in parts)


def _histc(tiler: Tiler, call: Call) -> Any:
    x, arguments = call.args[0], with_defaults(call)
    if not x.numel() or not x.ndim or not is_too_large(tiler, call, copies(1)):
        return NotImplemented
    lowest, highest = arguments["min"], arguments["max"]
    if lowest == highest:
        lowest, highest = (end.item() for end in x.aminmax())

    def count(tile: Array) -> Array:
        counts = torch.histc(tile, arguments["bins"], lowest, highest)
        return counts.double() if counts.is_floating_point() else counts.long()

    return deliver(call, [histograms.add_up(tiler, [x], count).to(x.dtype)])


def _bincount(tiler: Tiler, call: Call) -> Any:
    x, arguments = call.args[0], with_defaults(call)
    weights, least = arguments["weights"], arguments["minlength"]
    if x.ndim != 1 or not x.numel() or not is_too_large(tiler, call, copies(1)):
        return NotImplemented
    if x.is_floating_point() or least < 0 or (weights is not None and weights.shape != x.shape):
        return tiler.launch(call)
    lowest, highest = x.aminmax()
    if lowest < 0:
        torch.bincount(lowest[None])  # for PyTorch's own error
    return histograms.bincount(tiler, x, weights, max(int(highest) + 1, least))


def _fft(tiler: Tiler, call: Call) -> Any:
    x, arguments = call.args[0], with_defaults(call)
    axes, family = arguments["dim"], operator_of(call).family
    if not x.numel() or not axes or not is_too_large(tiler, call, TO_TRANSFORM, rereads=True):
        return NotImplemented
    if not _has_long_lines(tiler, x, axes, fourier.bytes_per_element(x)):
        return NotImplemented
    lengths = [x.shape[axis] for axis in axes]
    lengths[-1] = arguments.get("last_dim_size", lengths[-1])
    inverse = family == "_fft_c2r" or not arguments.get("forward", True)
    real = family == "_fft_c2r" or arguments.get("onesided", False)
    # The operator's 0, 1 and 2 divide by one, by the root of the length and by the length.
    norm = ("backward", "ortho", "forward")[:: -1 if inverse else 1][arguments["normalization"]]
    return deliver(call, [fourier.transform(tiler, x, axes, lengths, inverse, real, norm)])


RULES: dict[str, Rule] = {
    "cumsum": _scan(torch.cumsum, torch.add),
    "cumprod": _scan(torch.cumprod, torch.mul),
    "_logcumsumexp": _scan(lambda x, axis, dtype: x.logcumsumexp(axis), torch.logaddexp),
    "sort": _Rereading(_sort),
    "topk": _sort,
    **dict.fromkeys(("median", "nanmedian"), _median),
    **dict.fromkeys(("_unique", "_unique2"), _unique),
    "histc": _histc,
    "bincount": _bincount,
    **dict.fromkeys(("_fft_c2c", "_fft_r2c", "_fft_c2r"), _Rereading(_fft)),
}
