"""Arrays of 1 GiB in all from the RMM resource that RESOURCE names, set up as cuDF does."""

import os

import cupy
import rmm
from rmm.allocators.cupy import rmm_cupy_allocator

rmm.mr.set_current_device_resource(getattr(rmm.mr, os.environ["RESOURCE"])())
cupy.cuda.set_allocator(rmm_cupy_allocator)
columns = [cupy.arange(2**23 + 1000 * index) for index in range(16)]
for _ in range(3):
    columns = [column * 3 % 1009 + index for index, column in enumerate(columns[::-1])][::-1]
print(*(int(cupy.sort(column)[2**22]) + int(column.sum()) for column in columns))
