"""The settings that a program gives its framework's pool."""

import pytest

pytestmark = pytest.mark.gpu

BUDGETS = ("--device-budget", "1G", "--host-budget", "4G", "--memory", "paged")

CUPY_LIMIT = """
import contextlib
import cupy

MIB = 2**20
pool = cupy.get_default_memory_pool()
pool.set_limit(80 * MIB)

def as_many_as_fit(size):
    held = []
    with contextlib.suppress(cupy.cuda.memory.OutOfMemoryError):
        while len(held) < 100:
            held.append(cupy.empty(size, "uint8"))
    return held

small = as_many_as_fit(MIB)
assert (len(small), len(as_many_as_fit(4 * MIB))) == (80, 0)
del small[40:]
assert len(as_many_as_fit(4 * MIB)) == 10
"""


def test_cupys_limit_is_on_small_and_large_arrays_together(run_program):
    run_program(CUPY_LIMIT, *BUDGETS, variables=[("CUPY_GPU_MEMORY_LIMIT", "1000000")])


def test_pytorch_starts_with_a_large_segment_size(run_program):
    source = "import torch; assert torch.ones(2**20, device='cuda').sum() == 2**20"
    run_program(source, *BUDGETS, variables=[("PYTORCH_ALLOC_CONF", "large_segment_size_mb:256")])
