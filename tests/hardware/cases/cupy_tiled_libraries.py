"""CuPy's tiled transforms, linear algebra and filters against the same ones run whole."""

import cupy as cp
import numpy as np
from cupy_kit import reset  # noqa: F401 (the runner calls it)
from cupy_tiles import COUNT, same
from cupyx.scipy import ndimage
from shrunken import COLUMNS, ROWS

# The transforms are orthonormal, so their values are about one.
SINGLE_PRECISION = 1e-4


def volume(x):
    return x.reshape(40, ROWS // 40, COLUMNS)


def matrices(x):
    """Diagonally dominant."""
    return x.reshape(-1, 8, 8) + cp.asarray(20 * np.eye(8, dtype="f"))


def case_fft_of_a_volume():
    def work(x):
        spectrum = cp.fft.rfftn(volume(x), norm="ortho")
        assert spectrum.flags.c_contiguous
        return spectrum, cp.fft.irfftn(spectrum, norm="ortho")

    same(work, SINGLE_PRECISION)


def case_fft_of_columns():
    same(lambda x: cp.fft.ifft(x, ROWS + 10, 0, "ortho"), SINGLE_PRECISION)


def case_fft_of_one_long_axis():
    def work(x):
        spectrum = cp.fft.rfft(x.reshape(-1), norm="ortho")
        return spectrum, cp.fft.irfft(spectrum, norm="ortho")

    same(work, SINGLE_PRECISION)


def case_fft_of_a_prime_length():
    length = next(n for n in range(COUNT // 9, COUNT) if (n % np.arange(2, int(n**0.5) + 1)).all())
    same(lambda x: cp.fft.fft(x.reshape(-1), length, norm="ortho"), SINGLE_PRECISION)


def case_stacks_of_matrices():
    def work(x):
        a = matrices(x)
        return cp.linalg.inv(a), cp.linalg.solve(a, a[:, :, :2]), *cp.linalg.slogdet(a)

    same(work, SINGLE_PRECISION)


def case_filters():
    weights = cp.asarray(np.arange(24.0).reshape(4, 2, 3))

    def work(x):
        reflected = ndimage.correlate(volume(x), weights, mode="mirror", origin=(-2, 0, 1))
        return reflected, ndimage.correlate(volume(x), weights, mode="wrap")

    same(work)
