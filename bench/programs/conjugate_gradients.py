"""Solves a banded system with 256^3 unknowns, an iteration a step. A vector is 128 MiB."""

import sys

import cupy as cp

SIDE = 256
SIZE = SIDE**3

random = cp.random.default_rng(0)
bands = {offset: random.random(SIZE - offset) for offset in (1, SIDE, SIDE**2)}
diagonal = random.random(SIZE)
diagonal += 6  # dominant, so the matrix is positive definite


def multiply(vector: cp.ndarray) -> cp.ndarray:
    product = diagonal * vector
    for offset, band in bands.items():
        product[offset:] -= band * vector[:-offset]
        product[:-offset] -= band * vector[offset:]
    return product


solution = cp.zeros(SIZE)
residual = random.random(SIZE)
direction = residual.copy()
error = float((residual * residual).sum())
for step in range(int(sys.argv[1])):
    product = multiply(direction)
    length = error / float((direction * product).sum())
    solution += length * direction
    residual -= length * product
    del product
    previous, error = error, float((residual * residual).sum())
    direction *= error / previous
    direction += residual
    cp.cuda.Device().synchronize()
    print("step", step, error)
print("checksum", float(solution.sum()))
