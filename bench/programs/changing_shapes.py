"""Keeps 24 matrices of 16 to 81 MiB, and replaces, updates and sums them in no fixed order."""

import sys

import cupy as cp
import numpy as np

COUNT = 24

chance = np.random.default_rng(0)
values = cp.random.default_rng(0).random(4608, dtype=cp.float32)


def new_matrix() -> cp.ndarray:
    rows, columns = chance.integers(2048, len(values), size=2).tolist()
    return values[:rows, None] + values[None, :columns]


matrices = [new_matrix() for _ in range(COUNT)]
for step in range(int(sys.argv[1])):
    total = cp.zeros((), dtype=cp.float32)
    for replaced, updated, summed in chance.integers(COUNT, size=(20, 3)):
        matrices[replaced] = new_matrix()
        matrices[updated] *= 1.01
        total += matrices[summed].sum()
    print("step", step, float(total))
print("checksum", *(float(matrix.sum()) for matrix in matrices))
