"""Three thousand CuPy operations a step, on arrays so small that only the launches cost time."""

import sys

import cupy as cp

x = cp.linspace(0, 1, 1000, dtype=cp.float32)
y = cp.ones_like(x)
for step in range(int(sys.argv[1])):
    for _ in range(1000):
        y = cp.sin(y * 0.5 + x)
    print("step", step, float(y[-1]))
print("checksum", float(y.sum()))
