"""Discrete Fourier transforms.

Axes are transformed in turn, as many in one pass as fit in a tile. A line that is too long for a
tile is factored by the four-step method, or by Bluestein's if its length is prime.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from oversub.outofcore import lines
from oversub.outofcore.call import Array
from oversub.outofcore.elementwise import generate
from oversub.outofcore.layout import Box, Shape
from oversub.outofcore.tiler import Tiler

_BYTES_PER_PHASE = 64  # Phases are reckoned in integers and double precision.


class _Step(NamedTuple):
    function: str  # fft, ifft, rfft or irfft
    axis: int
    length: int  # the function's `n`
    norm: str


def bytes_per_element(x: Array) -> int:
    """Operand, contiguous copy, result and cuFFT's workspace, which awkward lengths multiply."""
    is_single = str(x.dtype).endswith(("float16", "float32", "complex64"))
    return 8 * (8 if is_single else 16)


def transform(
    tiler: Tiler,
    x: Array,
    axes: Sequence[int],
    lengths: Sequence[int],
    inverse: bool = False,
    real: bool = False,
    norm: str = "backward",
) -> Array:
    """`fftn(x, lengths, axes, norm)`, or `ifftn`, `rfftn` or `irfftn`.

    The axes are distinct and not negative, and `x` is not empty. The result may have any strides.
    """
    function = "ifft" if inverse else "fft"
    steps = [_Step(function, axis, n, norm) for axis, n in zip(axes, lengths, strict=True)]
    halved = [steps.pop()._replace(function="irfft" if inverse else "rfft")] if real else []
    view = tiler.view(x)
    steps.sort(key=lambda step: abs(view.strides[step.axis]) if view else 0)
    steps = [*steps, *halved] if inverse else [*halved, *steps]

    result = x
    while steps:
        count = 1
        while count < len(steps) and _fit_together(tiler, result, steps[: count + 1]):
            count += 1
        result = _run_pass(tiler, result, steps[:count], overwrite=result is not x)
        steps = steps[count:]
    return result


def _shape_after(x: Array, steps: Sequence[_Step]) -> Shape:
    lengths = {s.axis: s.length // 2 + 1 if s.function == "rfft" else s.length for s in steps}
    return tuple(lengths.get(axis, length) for axis, length in enumerate(x.shape))


def _fit_together(tiler: Tiler, x: Array, steps: Sequence[_Step]) -> bool:
    count = math.prod(max(step.length, x.shape[step.axis]) for step in steps)
    is_scattered = lines.is_scattered(tiler, x, [step.axis for step in steps])
    return count <= lines.longest(tiler, bytes_per_element(x)) and not is_scattered


def _apply(tiler: Tiler, steps: Sequence[_Step], tile: Array) -> list[Array]:
    for function, axis, length, norm in steps:
        tile = getattr(tiler.xp.fft, function)(tile, length, axis, norm)
    return [tile]


def _sample(tiler: Tiler, x: Array, steps: Sequence[_Step]) -> Array:
    """Has the type of the result."""
    return _apply(tiler, [step._replace(length=2) for step in steps], tiler.corner(x))[0]


def _run_pass(tiler: Tiler, x: Array, steps: Sequence[_Step], overwrite: bool) -> Array:
    shape, sample = _shape_after(x, steps), _sample(tiler, x, steps)
    axes, cost = [step.axis for step in steps], bytes_per_element(x)
    if lines.needs_transposing(tiler, x, axes, cost, tiler.need([x]) * (1 if overwrite else 2)):
        # The result stays transposed, which saves a pass.
        transposed = lines.empty_with_lines(tiler, tuple(x.shape), axes[0], x)
        transposed[...] = x
        x, overwrite = transposed, True
    if overwrite and (shape, sample.dtype) == (tuple(x.shape), x.dtype):
        out = x
    else:
        corner = tiler.corner(x).real if steps[-1].function == "irfft" else tiler.corner(x)
        out = tiler.empty(shape, tiler.cast(corner, sample.dtype), keep_order=True)

    if len(steps) > 1:
        lines.map_batches(tiler, x, axes, [out], cost, functools.partial(_apply, tiler, steps))
    else:
        step = steps[0]._replace(axis=-1)
        short = functools.partial(_apply, tiler, [step])
        long = functools.partial(_long_line, tiler, step)
        lines.map_lines(tiler, x, axes[0], [out], cost, short, long)
    return out


def _long_line(tiler: Tiler, step: _Step, line: Array, out: Array) -> None:
    function, _, length, norm = step
    line = line[: length // 2 + 1 if function == "irfft" else length]
    if length <= lines.longest(tiler, bytes_per_element(line)):  # Most of the line is cut off.
        out[...] = _apply(tiler, [step], line)[0]
        return
    if line.shape[0] < length:
        line = _padded(tiler, line, length)
    if function == "irfft":
        _mirror(tiler, line)
    inverse = function.startswith("i")
    result = _factored(tiler, line, inverse, norm)
    result = result.real if function == "irfft" else result
    # The result is a matrix to be read by rows, of which `rfft` keeps about half.
    rows, rest = divmod(out.shape[0], result.shape[1])
    if rows:
        out[: out.shape[0] - rest].reshape(rows, -1)[...] = result[:rows]
    if rest:
        out[-rest:] = result[rows, :rest]


def _padded(tiler: Tiler, line: Array, length: int, like: Array = None) -> Array:
    padded = tiler.empty((length,), line if like is None else like)
    padded[: line.shape[0]] = line
    padded[line.shape[0] :] = 0
    return padded


def _mirror(tiler: Tiler, spectrum: Array) -> None:
    """Fills in the second half of a real signal's spectrum."""
    end = (spectrum.shape[0] + 1) // 2

    def fill(tile: Array, box: Box) -> None:
        tile[...] = tiler.xp.flip(spectrum[end - box[0].stop : end - box[0].start], (0,)).conj()

    generate(tiler, spectrum[spectrum.shape[0] // 2 + 1 :], fill, scratch=3 * spectrum.itemsize)


def _factored(tiler: Tiler, line: Array, inverse: bool, norm: str) -> Array:
    """The complex transform of a long line, as a matrix."""
    length = line.shape[0]
    longest = lines.longest(tiler, bytes_per_element(line))
    divisors = [n for n in range(2, math.isqrt(length) + 1) if not length % n]
    if not divisors:
        return _bluestein(tiler, line, inverse, norm)[None]
    # With few rows, a column touches few chunks and needs no transposing.
    rows = next((n for n in divisors if length // n <= longest), divisors[-1])
    function = "ifft" if inverse else "fft"
    matrix = _run_pass(tiler, line.reshape(rows, -1), [_Step(function, 0, rows, norm)], False)

    def twiddle(tile: Array, box: Box) -> None:
        row, column = (tiler.arange(cut.stop - cut.start, tile) + cut.start for cut in box)
        tile *= _roots_of_unity(tiler, row[:, None] * column, length, inverse)

    generate(tiler, matrix, twiddle, _BYTES_PER_PHASE)
    last = _Step(function, 1, length // rows, norm)
    return _run_pass(tiler, matrix, [last], overwrite=True).swapaxes(0, 1)


def _bluestein(tiler: Tiler, line: Array, inverse: bool, norm: str) -> Array:
    """The transform as a convolution with a chirp, whose length can be a power of two."""
    length = line.shape[0]
    size = 1 << (2 * length - 2).bit_length()

    def chirp(first: int, count: int) -> Array:
        # (first + n) squared, without a product that could overflow.
        n = tiler.arange(count, line)
        squares = first * first % (2 * length) + (2 * first + n) * n
        return _roots_of_unity(tiler, squares % (2 * length), 2 * length, inverse)

    def modulate(tile: Array, box: Box) -> None:
        tile *= chirp(box[0].start, tile.shape[0])

    def fill_kernel(tile: Array, box: Box) -> None:
        tile[...] = chirp(box[0].start - (length - 1), tile.shape[0]).conj()

    signal = _padded(tiler, line, size, like=_sample(tiler, line, [_Step("fft", 0, 2, norm)]))
    generate(tiler, signal[:length], modulate, _BYTES_PER_PHASE)
    signal = transform(tiler, signal, [0], [size])
    kernel = _padded(tiler, signal[:0], size)
    generate(tiler, kernel[: 2 * length - 1], fill_kernel, _BYTES_PER_PHASE)
    signal *= transform(tiler, kernel, [0], [size])
    del kernel
    result = transform(tiler, signal, [0], [size], inverse=True)[length - 1 : 2 * length - 1]
    generate(tiler, result, modulate, _BYTES_PER_PHASE)
    if norm in ("ortho", "backward" if inverse else "forward"):
        result /= math.sqrt(length) if norm == "ortho" else length
    return result


def _roots_of_unity(tiler: Tiler, powers: Array, order: int, inverse: bool) -> Array:
    turn = (2j if inverse else -2j) * math.pi / order
    return tiler.xp.exp(tiler.cast(powers, tiler.xp.float64) * turn)
