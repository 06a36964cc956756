"""An ordinary NumPy program: runs each line that it reads, and prints how long that took."""

import sys
import time

import numpy as np

MIB = 1 << 20


def temporaries(size, count):
    x = np.ones(size // 8)
    for _ in range(count):
        (x * 2 + 1).sum()


def mixed_sizes():
    kept = [None] * 32
    for i, size in enumerate(np.random.default_rng(0).integers(1 << 10, 1 << 19, 500)):
        kept[i % 32] = np.ones(size)


def small_objects():
    {i: (str(i), [i] * 80, bytes(600)) for i in range(30_000)}


for line in sys.stdin:
    started = time.perf_counter()
    exec(line)
    print(time.perf_counter() - started, flush=True)
