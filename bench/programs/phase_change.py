"""Updates some of 40 arrays of 32 MiB in a loop, and changes the loop every three steps."""

import itertools
import sys

import cupy as cp

ELEMENTS = 2**23

random = cp.random.default_rng(0)
arrays = [random.random(ELEMENTS, dtype=cp.float32) for _ in range(40)]
phases = [arrays[:12], arrays[-12:], arrays[::-1], arrays[::2]]
for step in range(int(sys.argv[1])):
    phase = phases[step // 3 % len(phases)]
    for array in itertools.islice(itertools.cycle(phase), 120):
        array *= 1.001
    print("step", step, float(array.sum()))
print("checksum", *(float(array.sum()) for array in arrays))
