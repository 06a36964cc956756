"""Repeats a Gaussian filter of a CuPy volume of 3 GiB."""

import sys

import cupy
from cupyx.scipy import ndimage

volume = cupy.random.default_rng(0).random((928, 928, 928), dtype=cupy.float32)
cupy.cuda.runtime.deviceSynchronize()
print("ready")

for step in range(int(sys.argv[1])):
    result = None  # or two would be alive at once
    result = ndimage.gaussian_filter(volume, 2)
    cupy.cuda.runtime.deviceSynchronize()
    print("step", step)
print("checksum", *(float(part.std()) for part in cupy.array_split(result, 16)))
