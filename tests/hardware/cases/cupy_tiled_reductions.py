"""CuPy's tiled reductions. They take long to compile, so they have a process of their own."""

import cupy as cp
from cupy_kit import reset  # noqa: F401 (the runner calls it)
from cupy_tiles import same


def case_sums():
    same(
        lambda x: (x.sum(), x.sum(0), x.T.sum(0), (x > 0).sum(1), cp.nansum(x), cp.count_nonzero(x))
    )


def case_extremes():
    same(
        lambda x: (x.max(), x.min(0), x.argmax(), x.T.argmin(), x.argmax(1), x.any(), cp.ptp(x, 1))
    )


def case_moments():
    same(lambda x: (x.mean(), x.mean(0), x.var(), x.std(1, ddof=1), cp.linalg.norm(x)), 1e-3)
