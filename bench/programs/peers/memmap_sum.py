"""repeated_sum.py with its arrays in a file, uploaded one by one: `memmap_sum.py STEPS FOLDER`."""

import sys
import tempfile

import cupy as cp
import cupyx
import numpy as np

ELEMENTS = 2**27
COUNT = 24

random = cp.random.default_rng(0)
with tempfile.TemporaryFile(dir=sys.argv[2]) as file:
    staging = cupyx.empty_pinned(ELEMENTS, dtype=np.float32)
    for _ in range(COUNT):
        file.write(random.random(ELEMENTS, dtype=cp.float32).get(out=staging))
    file.flush()
    del staging
    arrays = np.memmap(file, dtype=np.float32, mode="r", shape=(COUNT, ELEMENTS))
    print("ready", float(cp.asarray(arrays[0]).sum()))
    for step in range(int(sys.argv[1])):
        print("step", step, *(float(cp.asarray(array).sum()) for array in arrays))
