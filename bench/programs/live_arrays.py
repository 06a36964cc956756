"""Tiny operations with few arrays alive, and with 100,000: `live_arrays.py ROUNDS OTHER_MIB`."""

import sys

import cupy as cp

rounds, other_mib = map(int, sys.argv[1:])
other_data = [cp.ones(2**24, dtype=cp.float32) for _ in range(other_mib // 64)]
x = cp.linspace(0, 1, 1000, dtype=cp.float32)


def work(label: str) -> None:
    y = x
    for _ in range(300):
        y = cp.sin(y * 0.5 + x)
    print(label, float(y[-1]))


for _ in range(rounds):
    for label, count in (("few", 0), ("many", 100_000)):
        alive = [cp.empty(256, dtype=cp.float32) for _ in range(count)]
        work("warm-up")
        for _ in range(5):
            work(label)
