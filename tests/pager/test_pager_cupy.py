"""CuPy's memory adapter, on a stand-in for CuPy's pool."""

import contextlib
import os

import pytest
from support import fake_cupy
from support.cuda import MiB
from support.paging import Array, Arrays, said, settle, start

import oversub
from oversub._native import gpu


def adapt(cuda, earlier_limit=None, **settings):
    start(device="16M", **settings)
    # Out of the import watcher's sight, so that only this adapter is installed.
    cupy = fake_cupy.install(cuda)
    if earlier_limit:
        cupy.get_default_memory_pool().set_limit(earlier_limit)
    from oversub.frameworks.cupy import pool as cupy_pool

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


def as_many_as_fit(pool, size):
    held = []
    with contextlib.suppress(fake_cupy.OutOfMemoryError):
        while len(held) * size < 200 * MiB:
            held.append(pool.allocator(size))
    return held


@pytest.mark.parametrize("when", ["before the start", "after it", "by variable", "over a variable"])
def test_a_limit_is_on_small_and_large_arrays_together(cuda, when):
    limit = 80 * MiB
    if "variable" in when:
        os.environ["CUPY_GPU_MEMORY_LIMIT"] = str(limit if when == "by variable" else MiB)
    pool = adapt(
        cuda, earlier_limit=limit if when in ("before the start", "over a variable") else 0
    )
    if when == "after it":
        pool.set_limit(limit)
    assert pool.get_limit() == limit
    small = as_many_as_fit(pool, MiB)
    assert len(small) == 80
    with pytest.raises(fake_cupy.OutOfMemoryError, match=f"total {limit}, limit {limit}"):
        pool.allocator(4 * MiB)
    del small[40:]
    large = as_many_as_fit(pool, 4 * MiB)
    assert len(large) == 10 and not as_many_as_fit(pool, MiB)
    pool.set_limit(0)
    assert len(as_many_as_fit(pool, 50 * MiB)) == 4


def test_slabs_do_not_use_up_a_small_limit(cuda):
    pool = adapt(cuda)
    pool.set_limit(5 * MiB)
    held = [pool.allocator(size) for size in (512, 4 * MiB, MiB - 512)]
    assert pool.total_bytes() == sum(each.mem.size for each in held) == 5 * MiB


def test_a_release_that_is_too_old_is_named_and_keeps_its_own_pool(cuda):
    cupy = fake_cupy.install(cuda, version="13.4.1")
    own = cupy.get_default_memory_pool()
    start(device="16M")
    assert "CuPy 13.4.1 is too old for oversub, which needs 13.5" in said()
    assert cupy.get_default_memory_pool() is own
    memory = cupy.cuda.get_allocator()(32 * MiB)
    Array(cuda, 32 * MiB, pointer=memory.ptr).check()
    with pytest.raises(oversub.OversubError, match=r"CuPy 13\.4\.1 is too old"):
        oversub.allocator()
