"""The rule for the transforms of `cupy.fft` and `cupyx.scipy.fft`."""

from __future__ import annotations

import importlib
import math
from typing import Any

import cupy
import numpy as np

from oversub.frameworks.cupy.arguments import by_name
from oversub.outofcore import fourier
from oversub.outofcore.call import Array, Call
from oversub.outofcore.layout import axis_index
from oversub.outofcore.tiler import Tiler

FUNCTIONS = [f"{kind}fft{rank}" for kind in ("", "i", "r", "ir") for rank in ("", "2", "n")]


def transform(tiler: Tiler, call: Call) -> Any:
    given = by_name(call)
    x, lengths, axes, norm, *_ = given.values()
    if given.get("overwrite_x"):
        call.writes = (0, "x")
    if not isinstance(x, cupy.ndarray) or not x.size or given.get("plan") is not None:
        return NotImplemented
    inverse, real = call.name.startswith("i"), "r" in call.name
    if call.name.endswith("fft"):
        lengths, axes = [lengths], [axes]
    found = _axes_and_lengths(x, axes, lengths, halved=inverse and real)
    if found is None or norm not in (None, "backward", "ortho", "forward"):
        return tiler.launch(call)  # for CuPy's own error
    axes, lengths = found
    count = x.size // math.prod(x.shape[axis] for axis in axes) * math.prod(lengths)
    fresh = fourier.bytes_per_element(x) // 2 * count
    if (
        not (tiler.must_tile([x], fresh) or tiler.exceeds_device([x], fresh // 4))
        or _has_own_plan()
    ):
        return NotImplemented

    is_fortran = x.flags.f_contiguous and len(axes) > 1 and not real
    x = x.real if real and not inverse else x
    result = fourier.transform(tiler, x, axes, lengths, inverse, real, norm or "backward")
    if len(axes) == 1 and axes[0] != x.ndim - 1:
        return result  # CuPy's is transposed too.
    return result.astype(result.dtype, "F" if is_fortran else "C", copy=False)


def _axes_and_lengths(
    x: Array, axes: Any, lengths: Any, halved: bool
) -> tuple[list[int], list[int]] | None:
    """With the defaults filled in. `x` has half the spectrum along the last axis if `halved`."""
    lengths, axes = ([each] if np.isscalar(each) else each for each in (lengths, axes))
    if axes is None:
        axes = range(-(x.ndim if lengths is None else len(lengths)), 0)
    indices = [index for axis in axes if (index := axis_index(axis, x.ndim)) is not None]
    lengths = [None] * len(indices) if lengths is None else lengths
    if not 0 < len(set(indices)) == len(axes) == len(lengths):
        return None
    defaults = [x.shape[axis] for axis in indices]
    if halved:
        defaults[-1] = 2 * (defaults[-1] - 1)
    lengths = [d if n is None else int(n) for n, d in zip(lengths, defaults, strict=True)]
    return (indices, lengths) if min(lengths) > 0 else None


def _has_own_plan() -> bool:
    """The program's plan or callbacks are for the whole array."""
    plan = importlib.import_module("cupy.cuda.cufft").get_current_plan()
    return plan is not None or cupy.fft.config.get_current_callback_manager() is not None
