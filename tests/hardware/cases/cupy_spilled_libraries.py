"""Library calls that themselves take the data past both budgets, and so onto the disk."""

import cupy as cp
import numpy as np
from cupy_crossing import WIDTH, rows_for
from cupy_kit import reset  # noqa: F401 (the runner calls it)
from cupyx.scipy import fft, ndimage

from oversub._native import gpu


def case_fft():
    x = cp.zeros((rows_for(0.55), WIDTH), cp.float32)
    x[:, 1] = 1
    expected = np.exp(-2j * np.pi * np.arange(WIDTH // 2 + 1) / WIDTH)
    for transform in cp.fft.rfft, fft.rfft:
        assert np.allclose(transform(x)[::499].get(), expected, atol=1e-5)


def case_filter_and_morphology():
    x = cp.zeros((rows_for(0.55), WIDTH), cp.float32)
    x[::2, 5] = 1
    widened = ndimage.maximum_filter(x, footprint=cp.asarray([[0, 1, 0], [1, 1, 1], [0, 1, 0]]))
    assert gpu.exceeds_memory() and float(widened.sum()) == len(x) + 2 * len(x[::2])
    assert ndimage.binary_dilation(x, output=widened, mask=x < 9) is widened
    assert float(widened.sum()) == len(x) + 2 * len(x[::2])


def case_half_precision_product():
    """Its depth is cut, and its tiles are large enough for the tensor cores."""
    a = cp.ones((rows_for(0.55) * WIDTH // 2048, 4096), cp.float16)
    b = cp.full(a.shape, 2**-10, cp.float16)
    product = a.T @ b
    assert float(product.min()) == float(product.max())
    assert abs(float(product.max()) * 2**10 / len(a) - 1) < 2e-3
