"""Sums some arrays and then updates them: `size_sweep.py STEPS ARRAYS PASSES_A_STEP`."""

import sys

import cupy as cp

ELEMENTS = 2**27 // 10  # ten arrays make 512 MiB

steps, count, passes = map(int, sys.argv[1:])
random = cp.random.default_rng(0)
arrays = [random.random(ELEMENTS, dtype=cp.float32) for _ in range(count)]
for step in range(steps):
    for _ in range(passes):
        sums = [array.sum() for array in arrays]
        for array in arrays:
            array *= 1.001
    print("step", step, float(sum(sums)))
print("checksum", *(float(array.sum()) for array in arrays))
