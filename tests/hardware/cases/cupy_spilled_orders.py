"""Sorts and scans that themselves take the data past both budgets, and so onto the disk."""

import cupy as cp
import numpy as np
from cupy_crossing import WIDTH, rows_for
from cupy_kit import reset  # noqa: F401 (the runner calls it)

from oversub._native import gpu


def case_sort():
    count = rows_for(0.55) * WIDTH
    result = cp.sort(cp.arange(count, 0, -1, dtype=cp.int32))
    assert gpu.exceeds_memory()
    result -= cp.arange(count, dtype=cp.int32)
    assert int(result.min()) == int(result.max()) == 1


def case_median_of_rows():
    x = cp.empty((rows_for(1.05), WIDTH), cp.float32)
    x[...] = cp.arange(WIDTH, 0, -1, dtype=cp.float32)
    x[3, 9] = float("nan")
    medians = cp.median(x, 1, overwrite_input=True).get()
    assert np.isnan(medians[3]) and set(np.delete(medians, 3)) == {WIDTH / 2 + 0.5}


def case_count_of_a_mask():
    count = rows_for(0.14) * WIDTH * 4
    sums = cp.ones(count, bool).cumsum()
    assert sums.nbytes > gpu.operand_capacity()
    assert np.array_equal(sums[::9973].get(), np.arange(1, count + 1, 9973))
