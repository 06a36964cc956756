"""An ordinary NumPy job: job.py MIB. It waits for a line between making its data and using it."""

import sys

import numpy as np

STEP = 4 << 20
arrays = [np.arange(i * STEP, (i + 1) * STEP) for i in range(int(sys.argv[1]) // 32)]
print("ready", flush=True)
input()
for array in arrays:
    array += 1
print(sum(int(array.sum()) for array in arrays))
