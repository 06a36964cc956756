"""CuPy's memory adapter over managed memory, on a stand-in for CuPy's pool."""

import pytest
from support import fake_cupy
from support.cuda import MiB
from support.managed import start_managed
from support.paging import Array


def fill_the_budget(cuda):
    start_managed(cuda, host_room=48 * MiB, overflow="refuse")
    fake_cupy.install(cuda)
    from oversub.frameworks.cupy import pool as cupy_pool

    pool = cupy_pool.install()
    small = [pool.malloc(MiB) for _ in range(32)]
    assert cuda.counter("managed_bytes") == 32 * MiB
    del small
    cached = pool.malloc(40 * MiB).ptr  # Only once the slabs' cache has been emptied.
    cuda.reset_counters()
    memory = pool.malloc(36 * MiB)
    assert (memory.ptr, pool.used_bytes()) == (cached, 40 * MiB)
    assert cuda.counter("cuMemAllocManaged") == 0
    with pytest.raises(fake_cupy.OutOfMemoryError, match="cannot allocate 36 MiB of managed"):
        pool.malloc(36 * MiB)
    Array(cuda, 36 * MiB, pointer=memory.ptr).check()
    del memory
    pool.free_all_blocks()
    assert cuda.counter("managed_bytes") == 0


@pytest.mark.parametrize("cupti_taken", [0, 1])
def test_blocks_are_pooled_and_running_out_is_cupys_error(run, cupti_taken):
    run(fill_the_budget, env={"SIM_CUPTI_TAKEN": cupti_taken})
