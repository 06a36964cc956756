"""CuPy's memory adapter, on a stand-in for CuPy's pool."""

import pytest
from support import fake_cupy
from support.cuda import MiB
from support.paging import Array, Arrays, settle, start

from oversub._native import gpu


def adapt(cuda, **settings):
    start(device="16M", **settings)
    # Out of the import watcher's sight, so that only this adapter is installed.
    cupy = fake_cupy.install(cuda)
    from oversub.adapters import cupy_pool

    pool = cupy_pool.install()
    assert cupy.get_default_memory_pool() is pool
    assert cupy.cuda.get_allocator() is pool.allocator
    return pool


def test_small_arrays_share_slabs_and_never_take_a_large_block(cuda):
    pool = adapt(cuda)
    pool.allocator(64 * MiB)
    small = [pool.allocator(100_000) for _ in range(100)]
    assert {gpu.allocation_size(each.ptr) for each in small} == {8 * MiB}
    assert pool.total_bytes() == settle().allocated == 80 * MiB
    del small
    pool.free_all_blocks()
    assert pool.total_bytes() == settle().allocated == 0


def test_a_cached_block_is_reused_whole_and_only_for_a_similar_size(cuda):
    pool = adapt(cuda)
    cached = pool.allocator(40 * MiB).ptr
    distant, close = pool.allocator(8 * MiB), pool.malloc(36 * MiB)
    assert gpu.allocation_size(distant.ptr) == 8 * MiB
    assert close.ptr == cached
    assert pool.used_bytes() == pool.total_bytes() == 48 * MiB


def test_cached_blocks_are_not_written_and_reused_ones_are(cuda):
    pool = adapt(cuda)
    memory = pool.allocator(12 * MiB)
    Array(cuda, 12 * MiB, pointer=memory.ptr)
    del memory
    small = Array(cuda, 2 * MiB)
    small.add()
    Array(cuda, 12 * MiB).check()
    assert settle().moved.to_host <= small.size

    memory = pool.allocator(12 * MiB)
    array = Array(cuda, 12 * MiB, seed=5, pointer=memory.ptr)
    Arrays(cuda, count=4, size=4 * MiB).check_all()
    array.check()


def run_out(cuda):
    pool = adapt(cuda, host_room=40 * MiB, spill_budget=0)
    small = [pool.allocator(MiB) for _ in range(32)]
    del small
    memory = pool.allocator(36 * MiB)  # Only once the slabs' cache has been emptied.
    array = Array(cuda, 36 * MiB, pointer=memory.ptr)
    with pytest.raises(
        fake_cupy.OutOfMemoryError, match=r"bytes\. oversub: cannot allocate 36 MiB"
    ):
        pool.allocator(36 * MiB)
    array.check()
    del memory
    pool.free_all_blocks()
    assert settle().allocated == 0


@pytest.mark.parametrize("cupti_taken", [0, 1])
def test_running_out_empties_every_cache_and_then_is_cupys_error(run, cupti_taken):
    run(run_out, env={"SIM_CUPTI_TAKEN": cupti_taken})
