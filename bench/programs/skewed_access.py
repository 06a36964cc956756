"""Picks among 40 arrays of 32 MiB by Zipf's law, to update one whole or to gather a little."""

import sys

import cupy as cp
import numpy as np

ELEMENTS = 2**23
COUNT = 40

chance = np.random.default_rng(0)
random = cp.random.default_rng(0)
arrays = [random.random(ELEMENTS, dtype=cp.float32) for _ in range(COUNT)]
indices = cp.asarray(chance.integers(ELEMENTS, size=(64, 4096)))
popularity = 1 / chance.permutation(np.arange(1, COUNT + 1))
popularity /= popularity.sum()

for step in range(int(sys.argv[1])):
    total = cp.zeros((), dtype=cp.float32)
    for chosen in chance.choice(COUNT, size=200, p=popularity):
        if chance.random() < 0.5:
            arrays[chosen] *= 1.001
        else:
            total += arrays[chosen][indices[int(chance.integers(len(indices)))]].sum()
    print("step", step, float(total))
print("checksum", *(float(array.sum()) for array in arrays))
