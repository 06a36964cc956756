"""Centres 4 GiB of samples and fits a linear model to them, on the GPU if there is one.

    oversub run --host-budget 1G --device-budget 1G examples/larger_than_memory.py

Nothing here knows of oversub. Plain Python runs it too, given the memory.
"""

import time

import numpy

PARTS = 16
FEATURES = 16
ROWS = 4 * 2**20  # 256 MiB a part


def array_library():
    try:
        import cupy

        if cupy.cuda.is_available():
            return cupy
    except (ImportError, RuntimeError):
        pass
    return numpy


xp = array_library()
started = time.perf_counter()
random = xp.random.default_rng(0)
true_weights = xp.linspace(-1, 1, FEATURES, dtype=xp.float32)

# Column 0 is the target: a weighted sum of the others, and noise.
parts = []
for _ in range(PARTS):
    part = random.random((FEATURES, ROWS), dtype=xp.float32)
    part[0] += true_weights[1:] @ part[1:]
    parts.append(part)
size = sum(part.nbytes for part in parts) / 2**30
print(f"made {size:.0f} GiB of samples with {xp.__name__}")

mean = sum(part.mean(axis=1, keepdims=True) for part in parts) / PARTS
covariance = xp.zeros((FEATURES, FEATURES))
for part in parts:
    part -= mean
    covariance += part @ part.T
weights = xp.linalg.solve(covariance[1:, 1:], covariance[1:, 0])

error = float(abs(weights - true_weights[1:]).max())
print(f"fitted {len(weights)} weights to {PARTS * ROWS:,} rows; largest error {error:.4f}")
print(f"took {time.perf_counter() - started:.1f} s")
