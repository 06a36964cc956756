"""Updates 1 GiB and then 4 GiB, and after each prints that size and its own anonymous memory."""

import ctypes
import re
from pathlib import Path

import cupy as cp

ARRAY_SIZE = 2**26
PR_SET_THP_DISABLE = 41


def anonymous_memory() -> int:
    """The heap and private mappings. The driver's pinned pages are not among them."""
    return 1024 * int(
        re.findall(r"Anonymous:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]
    )


ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)  # or it would grow 2 MiB at a time
arrays = []
for size in (2**30, 2**32):
    while len(arrays) * ARRAY_SIZE < size:
        arrays.append(cp.ones(ARRAY_SIZE // 4, dtype=cp.float32))
    for array in arrays * 3:
        array *= 1.01
    cp.cuda.Device().synchronize()
    print(size, anonymous_memory())
