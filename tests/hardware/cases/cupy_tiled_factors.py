"""CuPy's tiled factorizations of stacks of matrices against the same ones run whole."""

import cupy as cp
import numpy as np
from cupy_kit import reset  # noqa: F401 (the runner calls it)
from cupy_tiles import COUNT, same

SINGLE_PRECISION = 1e-4
BATCHED = 16
# cuSOLVER takes some kinds one matrix at a time, so those get few and large ones.
LOOPED = int(COUNT**0.3)


def stack(x, side):
    """Diagonally dominant, and just too many to factor whole."""
    count = COUNT // (6 * side**2)
    diagonal = np.diag(np.linspace(3 * side, 30 * side, side, dtype="f"))
    return x.reshape(-1)[: count * side**2].reshape(count, side, side) + cp.asarray(diagonal)


def case_cholesky():
    same(lambda x: cp.linalg.cholesky(stack(x, BATCHED)), SINGLE_PRECISION)


def case_qr():
    same(lambda x: tuple(cp.linalg.qr(stack(x, LOOPED))), SINGLE_PRECISION)


def case_svd_and_pseudo_inverse():
    def work(x):
        a = stack(x, BATCHED)
        return *cp.linalg.svd(a), cp.linalg.svd(a, compute_uv=False), cp.linalg.pinv(a)

    same(work, SINGLE_PRECISION)


def case_symmetric_eigenvalues():
    def work(x):
        a = stack(x, BATCHED)
        return *cp.linalg.eigh(a), cp.linalg.eigvalsh(a, "U")

    same(work, SINGLE_PRECISION)


def case_general_eigenvalues():
    same(lambda x: tuple(cp.linalg.eig(stack(x, LOOPED))), SINGLE_PRECISION)
