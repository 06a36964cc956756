"""What CuPy builds on cuFFT, cuSOLVER and CUB, and its image filters."""

import functools
import sys

import numpy as np

from support.fake_cupy import device
from support.fake_cupy.arrays import call_library
from support.fake_cupy.device import Array
from support.fake_cupy.kernels import ElementwiseKernel


def _like_numpys(function, *operands):
    """One launch that no gate sees, with results of the shapes and types that NumPy gives."""
    results = function(*map(device.values_of, operands))
    parts = results if isinstance(results, tuple) else (results,)
    outs = [Array.new(part.shape, part.dtype) for part in parts]
    if device.launch(*operands, *outs):
        for out, part in zip(outs, parts, strict=True):
            out.values[...] = part
    if not isinstance(results, tuple):
        return outs[0]
    return getattr(results, "_make", tuple)(outs)


def histogram(x, bins=10, range=None, density=False, weights=None):
    return _like_numpys(lambda x, b, w: np.histogram(x, b, range, density, w), x, bins, weights)


def bincount(x, weights=None, minlength=None):
    return _like_numpys(np.bincount, x, weights, minlength or 0)


_search = ElementwiseKernel(
    "S x, raw T bins, bool right",
    "int64 y",
    "y = bins.searchsorted(x, ['left', 'right'][int64(right)])",
)


def searchsorted(a, v, side="left"):
    return _search(v, a, side == "right", Array.new(v.shape, int))


def unique(ar, return_index=False, return_inverse=False, return_counts=False, *, equal_nan=True):
    module = sys.modules["cupy._manipulation.add_remove"]
    return module._unique_1d(ar, return_index, return_inverse, return_counts, equal_nan=equal_nan)


def unique_1d(ar, return_index=False, return_inverse=False, return_counts=False, equal_nan=True):
    wanted = return_index, return_inverse, return_counts
    return _like_numpys(lambda values: np.unique(values, *wanted, equal_nan=equal_nan), ar)


class Plan1d:
    def __init__(self, transform):
        self._transform = transform

    def fft(self, a, out, direction):
        call_library(self._transform, None, None, a, out=out)


def _transform(name):
    usual_axes = (-2, -1) if name.endswith("2") else None

    def execute(a, *options):
        expected = getattr(np.fft, name)(a.values, *options)
        out = Array.new(expected.shape, expected.dtype)
        Plan1d(lambda _: expected).fft(a.copy(), out, -1)
        return out

    def along_one_axis(a, n=None, axis=-1, norm=None):
        return execute(a, n, axis, norm)

    def along_several(a, s=None, axes=usual_axes, norm=None):
        return execute(a, s, axes, norm)

    function = along_one_axis if name.endswith("fft") else along_several
    function.__name__ = function.__qualname__ = name
    return function


TRANSFORMS = {
    name: _transform(name)
    for name in (f"{kind}fft{rank}" for kind in ("", "i", "r", "ir") for rank in ("", "2", "n"))
}


def _decomposition(function):
    @functools.wraps(function)
    def run(*args, **kwargs):
        copies = [each.copy() if isinstance(each, Array) else each for each in args]
        return _like_numpys(functools.partial(function, **kwargs), *copies)

    return run


LINALG = {
    name: _decomposition(getattr(np.linalg, name))
    for name in (
        *("cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq", "pinv"),
        *("qr", "slogdet", "solve", "svd"),
    )
}

_PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}


def correlate(input, weights, output=None, mode="reflect", origin=0):
    """The kernel has CuPy's name, and its lines that give the origin."""
    modes = [mode] * input.ndim if isinstance(mode, str) else mode
    offsets = np.array(weights.shape) // 2 + origin
    code = [f"# _i = i; ind_0 = _i - {offsets[0]};"]
    code += [f"# ind_{j} = _i % ysize_{j} - {offsets[j]};" for j in range(1, input.ndim)]
    for axis, (offset, width) in enumerate(zip(offsets.tolist(), weights.shape, strict=True)):
        margins = [(offset, width - 1 - offset) if j == axis else (0, 0) for j in range(input.ndim)]
        code.append(f"x = pad(x, {margins}, {_PADDING.get(modes[axis], modes[axis])!r})")
    code.append("y = tensordot(lib.stride_tricks.sliding_window_view(x, w.shape), w, w.ndim)")
    names = "_".join(modes[:1] if len(set(modes)) == 1 else modes).replace("wrap", "grid_wrap")
    window = "_".join(map(str, weights.shape))
    name = f"cupyx_scipy_ndimage_correlate_{input.ndim}d_{names}_w{window}"
    output = Array.new(input.shape, input.dtype) if output is None else output
    return ElementwiseKernel("raw X x, raw W w", "Y y", "\n".join(code), name)(
        input, weights, output
    )


def uniform_filter1d(input, size):
    return correlate(input, device.asarray(np.full((*[1] * (input.ndim - 1), size), 1 / size)))


FILTERS = {"correlate": correlate, "uniform_filter1d": uniform_filter1d}
