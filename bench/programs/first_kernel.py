"""Prints the machine's clock as soon as one kernel has finished."""

import time

import cupy as cp

cp.arange(1000)
cp.cuda.Device().synchronize()
print(time.monotonic())
