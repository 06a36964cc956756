"""A Numba kernel over arrays of 1 GiB in all."""

import numpy as np

np.row_stack = np.vstack  # numba-cuda 0.30 asks for it, and NumPy 2.5 has none

from numba import cuda  # noqa: E402


@cuda.jit
def mix(target, source):
    index = cuda.grid(1)
    target[index] = (target[index] * 3 + source[index] + index) % 1009


arrays = [cuda.to_device(np.full(2**24, index, np.int32)) for index in range(1, 17)]
for _ in range(3):
    for target, source in zip(arrays[1:], arrays, strict=False):
        mix[2**16, 256](target, source)
print(*(int(array.copy_to_host().sum()) for array in arrays))
