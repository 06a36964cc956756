"""Fills, squares, reduces and slices one array, of as many GiB as the last argument says."""

import sys

import cupy as cp

COLUMNS = 2**15

rows = int(sys.argv[-1]) * 2**30 // (4 * COLUMNS)
x = cp.random.default_rng(0).random((rows, COLUMNS), dtype=cp.float32)
print("filled", float(x[-1, -1]))
x **= 2
print("squared", float(x[-1, -1]))
print("sum", float(x.sum()))
row_sums = x.sum(axis=1)
print("rows", float(row_sums.min()), float(row_sums.max()))
print("slice", *cp.sort(x[rows // 2])[::4096].tolist())
