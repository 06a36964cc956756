"""What the cases of both frameworks share."""

import time

import numpy as np

MIB = 2**20
GIB = 2**30

# Enough that nothing is on the GPU merely because it was used last.
COOLING_LAUNCHES = 40


class Unavailable(Exception):
    """This build or GPU does not offer what the case needs."""


def noise(*shape, seed=0):
    """The same float32 values, from -0.5 to 0.5, in every process."""
    values = np.random.default_rng([seed, *shape]).random(shape, dtype=np.float32)
    values -= 0.5
    return values


def well_conditioned(*shape):
    """Symmetric positive definite matrices, with determinants near one."""
    side = shape[-1]
    values = noise(*shape) / np.float32(side)
    return values + values.swapaxes(-1, -2) + np.eye(side, dtype=np.float32)


def eventually(condition, seconds=5):
    """Whether `condition()` comes true: memory moves, and is given back, in the background."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
