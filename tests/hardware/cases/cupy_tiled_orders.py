"""CuPy's tiled sorts, scans, counts and indexing against the same ones run whole."""

import cupy as cp
from cupy_kit import reset  # noqa: F401 (the runner calls it)
from cupy_tiles import COUNT, assign, rows, same
from shrunken import COLUMNS, ROWS


def varied(x):
    """About a thousand values, and NaNs."""
    x += (cp.arange(COLUMNS, dtype=cp.float32) % 200) * 5
    x[::7, 3] = float("nan")
    return x


def case_sort_of_one_long_axis():
    same(lambda x: cp.sort(varied(x).reshape(-1)))


def case_argsort_is_stable():
    same(lambda x: varied(x).argsort(None))


def case_lexsort():
    same(lambda x: cp.lexsort(varied(x).reshape(4, -1)))


def case_sort_of_columns_and_partition_of_rows():
    same(lambda x: (cp.sort(varied(x), 0), cp.partition(x, COLUMNS // 2)[:, COLUMNS // 2]))


def case_unique():
    same(lambda x: cp.unique(varied(x), True, True, True))


def case_scans():
    same(lambda x: ((x > 0).cumsum(), x.cumsum(0), cp.cumprod(x * 0 - 1, 1, out=x)))


def case_histograms():
    def work(x):
        flat = x.reshape(-1)
        counted = cp.bincount((flat + 2).astype(cp.int32), flat)
        return *cp.histogram(x, 7), counted, cp.searchsorted(cp.arange(-1, 2), x)

    same(work)


def case_masks():
    def work(x):
        picked = x[x > 0], x[x[:, 0] > 0], *(x > 1).nonzero()
        return *picked, assign(x, x > 0, picked[0] + 5)

    same(work)


def case_several_indices():
    def work(x):
        order = cp.arange(COLUMNS)[None, ::-3]
        return x[rows(99), rows(99)], cp.take_along_axis(x, order, 1)

    same(work)


def case_put_and_add_at():
    def work(x):
        x.put(cp.arange(-5, COUNT - 5, 97), x[1, :7] + 5)
        cp.add.at(x, rows(ROWS // 4), x[0] + 1)
        return x

    same(work)
