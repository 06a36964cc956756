"""Operations that themselves take the data past both budgets, at the true capacity."""

import tempfile

import cupy as cp
import numpy as np
from cupy_kit import reset  # noqa: F401 (the runner calls it)
from support import eventually

from oversub._native import gpu

WIDTH = 2**14


def rows_for(share):
    """How many rows of float32 take this share of the capacity."""
    cp.zeros(1)
    assert eventually(lambda: not gpu.exceeds_memory())
    return int(gpu.operand_capacity() * share) // (4 * WIDTH)


def case_result_of_a_ufunc():
    x = cp.full((rows_for(0.6), WIDTH), 3, cp.float32)
    y = x * 2
    assert float(y.min()) == float(y.max()) == 6
    del y
    assert float((x * 3).max()) == 9  # from the pool's cache, with no allocation to refuse


def case_outer_product():
    rows = rows_for(1.2)
    product = cp.arange(rows, dtype=cp.float32)[:, None] @ cp.ones((1, WIDTH), cp.float32)
    assert np.array_equal(product.min(axis=1).get(), np.arange(rows))


def case_random_fill():
    shape = (rows_for(1.2), WIDTH)
    x = cp.random.default_rng(0).standard_normal(shape, cp.float32)
    assert (x[0] == cp.random.default_rng(0).standard_normal(WIDTH, cp.float32)).all()
    assert abs(float(x.std()) - 1) < 1e-3


def case_upload_and_download_through_a_memory_map():
    rows = rows_for(1.1)
    with tempfile.TemporaryFile(dir="/var/tmp") as file:
        mapped = np.memmap(file, np.float32, "w+", shape=(rows, WIDTH))
        mapped[:, 0] = np.arange(rows)
        x = cp.asarray(mapped)
        x += 1
        x.get(out=mapped)
        assert np.array_equal(mapped[:, 0], np.arange(rows) + 1) and mapped[-1, -1] == 1


def case_a_launch_that_proves_too_large_is_refused():
    survivor = cp.arange(5)
    source = 'extern "C" __global__ void scribble(float* x) { x[threadIdx.x] = 1; }'
    x = cp.empty((rows_for(1.2), WIDTH), cp.float32)
    x[0] = 0
    try:
        cp.RawKernel(source, "scribble")((2**20,), (256,), (x,))
    except cp.cuda.memory.OutOfMemoryError as error:
        assert "raw kernel" in str(error), error
    else:
        raise AssertionError("it was not refused")
    assert int(survivor.sum()) == 10 and not x[0].any()
