"""The rule for the kernels behind the filters and morphology of `cupyx.scipy.ndimage`.

One generator writes them all. A kernel's name gives its modes and window, and its code the origin.
"""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from typing import Any

import cupy

from oversub.outofcore import stencils
from oversub.outofcore.call import Array, Call
from oversub.outofcore.tiler import Tiler

_NAME = re.compile(r"cupyx_scipy_ndimage_.*_\d+d_([a-z_]+)_w(\d+(?:_\d+)*)")
_OFFSET = re.compile(r"\bind_(\d+) = _i(?: % ysize_\d+)? - (-?\d+);")
_IMAGES = ("x", "mask")  # the parameters with the shape of the result


def any_filter(tiler: Tiler, call: Call) -> Any:
    """Within a rule, its kernel comes to the next one even if the data fits in memory."""
    return call()


def filter_kernel(tiler: Tiler, call: Call) -> Any:
    kernel, *inputs, out = call.args
    halos = _halos(kernel)
    if not halos or len(inputs) != kernel.nin:
        return NotImplemented
    if not tiler.must_tile(arrays := call.arrays(cupy.ndarray)) and not tiler.exceeds_device(
        arrays
    ):
        return NotImplemented
    places = [n for n, parameter in enumerate(kernel.in_params) if parameter.name in _IMAGES]

    def compute(parts: list[Array]) -> Array:
        arguments = (dict(enumerate(inputs)) | dict(zip(places, parts, strict=True))).values()
        result = tiler.empty(parts[0].shape, out)
        return tiler.run_whole(replace(call, args=(kernel, *arguments, result)))

    done = stencils.apply(tiler, [inputs[n] for n in places], out, halos, compute)
    return out if done else NotImplemented


@functools.lru_cache(maxsize=1024)
def _halos(kernel: Any) -> list[stencils.Halo]:
    """Empty for a kernel that the generator did not write."""
    name = _NAME.match(kernel.name)
    offsets = {int(axis): int(offset) for axis, offset in _OFFSET.findall(kernel.operation)}
    widths = list(map(int, name[2].split("_"))) if name else []
    if not name or sorted(offsets) != list(range(len(widths))):
        return []
    modes = name[1].replace("grid_", "").split("_")
    modes = modes * len(widths) if len(modes) == 1 else modes
    return [
        stencils.Halo(max(offsets[axis], width - 1 - offsets[axis]), wraps=modes[axis] == "wrap")
        for axis, width in enumerate(widths)
    ]
