"""bitsandbytes exits the process if managed memory is refused, so it is not left to ask for any."""

import importlib
import sys
from pathlib import Path

import pytest
from support.cuda import MiB
from support.paging import Array, settle, start

# It needs a GPU to make state. This is how it chooses the memory, and what it does on an error.
OPTIMIZER = """
import ctypes, os

class Optimizer8bit:
    def __init__(self, is_paged=False):
        self.is_paged = is_paged

    def get_state_buffer(self, cuda, size):
        if not self.is_paged:
            return cuda.alloc(size)
        pointer = ctypes.c_uint64()
        if cuda.status.cuMemAllocManaged(pointer, size, 1):
            os._exit(1)
        return pointer.value
"""


def paged_optimizer():
    Path("bitsandbytes/optim").mkdir(parents=True)
    Path("bitsandbytes/__init__.py").touch()
    Path("bitsandbytes/optim/optimizer.py").write_text(OPTIMIZER)
    sys.path.insert(0, ".")
    return importlib.import_module("bitsandbytes.optim.optimizer").Optimizer8bit(is_paged=True)


def test_state_beyond_the_host_budget_goes_to_disk(cuda):
    start(device="16M", host_room=32 * MiB)
    optimizer = paged_optimizer()
    Array(cuda)  # The parameters.
    buffers = [optimizer.get_state_buffer(cuda, 4 * MiB) for _ in range(20)]
    for state in [Array(cuda, seed=seed, pointer=at) for seed, at in enumerate(buffers)]:
        state.check()
    assert settle().moved.from_spill > 0
    assert cuda.counter("cuMemAllocManaged") == 0


def make_state(cuda, **settings):
    start(device="16M", **settings)
    optimizer = paged_optimizer()
    Array(cuda)
    optimizer.get_state_buffer(cuda, 4 * MiB)
    return cuda.counter("cuMemAllocManaged")


@pytest.mark.parametrize(("settings", "env"), [({"ipc": "driver"}, {}), ({}, {"SIM_VMM": 0})])
def test_it_pages_itself_where_oversub_does_not(run, settings, env):
    assert run(make_state, keywords=settings, env=env).value == 1
