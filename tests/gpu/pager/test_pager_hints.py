"""keep, prefetch and evict, and what the pools say of their blocks."""

import gc

import pytest
from support.cuda import MiB
from support.paging import Array, Arrays, Background, evicted, settle, start, wait_until

import oversub
from oversub._native import gpu
from oversub.runtime import hints


def is_kept(array):
    """Asks the pager itself to evict it, which unlike oversub.evict releases nothing."""
    array.add()
    before = settle().moved.to_host
    gpu.evict(array.pointer, array.size)
    return settle().moved.to_host == before


def churn(cuda):
    others = Arrays(cuda, count=8, size=4 * MiB)
    others.check_all()
    return others


@pytest.mark.both_drivers
def test_evict_returns_gpu_memory_and_prefetch_brings_the_array_back(cuda):
    start(device="32M")
    array = Array(cuda, 8 * MiB)
    before = settle().device.used
    oversub.evict(array)
    assert settle().device.used == before - array.size
    oversub.prefetch(array)
    wait_until(lambda: settle().moved.to_device == array.size)
    array.check()
    assert settle().stalled_seconds == 0


def test_prefetch_reaches_the_spill_file(cuda):
    start(device="16M", host_room=32 * MiB, prefetch=False)
    arrays = evicted(cuda, 14)
    array = next(each for each in arrays if gpu.spilled([(each.pointer, each.size)]))
    oversub.prefetch(array)
    wait_until(lambda: not gpu.spilled([(array.pointer, array.size)]))
    array.check()


@pytest.mark.both_drivers
@pytest.mark.parametrize("kind", [Array, Arrays.view], ids=["watched", "unwatchable"])
def test_a_kept_array_stays_until_it_is_evicted(cuda, kind):
    start(device="32M")
    array = Array(cuda)
    handle = array if kind is Array else Arrays.view(array.pointer, array.size)
    oversub.keep(handle)
    oversub.keep(handle)
    assert is_kept(array)
    oversub.evict(handle)
    assert not is_kept(array)
    array.check()


def test_memory_is_kept_until_its_last_keeper_is_gone(cuda):
    start(device="32M")
    array = Array(cuda)
    first, second = (Array(cuda, pointer=array.pointer) for _ in range(2))
    oversub.keep(first)
    oversub.keep(second)
    del first
    gc.collect()
    assert is_kept(array)
    del second
    gc.collect()
    assert not is_kept(array)


def test_keeping_too_much_is_a_memory_error_that_loses_nothing(cuda):
    start(device="16M", host_room=32 * MiB, stall_timeout=6)
    arrays = [Array(cuda, 8 * MiB, seed) for seed in range(8)]
    with pytest.raises(MemoryError, match="kept in place"):
        for array in arrays:
            oversub.keep(array)
    for array in arrays:
        array.check()
        array.free()
    assert settle().allocated == 0


def test_hints_need_no_context_and_ignore_memory_that_is_not_paged(cuda):
    start(device="16M")
    small = Array(cuda, 1024)
    for array in (small, Array(cuda)):
        for hint in (oversub.keep, oversub.evict, oversub.prefetch):
            Background(cuda, lambda hint=hint, array=array: hint(array), context=0).result()
        array.check()
    assert settle().moved.to_host == 4 * MiB


def test_a_host_array_is_refused_by_name():
    with pytest.raises(TypeError, match="not a list"):
        oversub.keep([1])


@pytest.mark.parametrize(
    ("shape", "strides", "span"),
    [
        ((3, 5), None, (1000, 60)),
        ((3, 5), (40, 8), (1000, 116)),
        ((3, 5), (-20, 4), (960, 60)),
        ((7, 5), (0, 4), (1000, 20)),
        ((), None, (1000, 4)),
        ((3, 0), (0, 4), (1000, 0)),
    ],
)
def test_a_views_span_covers_its_elements(shape, strides, span):
    view = Arrays.view(1000, 0)
    view.__cuda_array_interface__ |= {"shape": shape, "strides": strides, "typestr": "<f4"}
    assert hints.span_of(view) == span


def test_a_dead_block_is_dropped_and_not_written(cuda):
    start(device="16M")
    dead = Array(cuda, 12 * MiB)
    gpu.BlockInUse(dead.pointer, dead.size)
    others = [Array(cuda, 2 * MiB)]
    for _ in range(3):
        others[0].add()
    oversub.evict(others[0])
    before = settle().moved.to_host
    Array(cuda, 14 * MiB).check()
    assert settle().moved.to_host == before
    in_use = gpu.BlockInUse(dead.pointer, dead.size)
    dead.fill(seed=9)
    churn(cuda)
    dead.check()
    del in_use


@pytest.mark.parametrize("way", ["named", "handed out", "news comes late", "only a part"])
def test_the_hint_that_a_block_is_dead_can_be_void(cuda, way):
    start(device="16M")
    array = Array(cuda)
    in_use = gpu.BlockInUse(array.pointer, array.size // 2 if way == "only a part" else array.size)
    if way == "news comes late":
        _next_use = gpu.BlockInUse(array.pointer, array.size)
    del in_use
    if way == "named":
        array.fill(seed=5)
    if way == "handed out":
        _next_use = gpu.BlockInUse(array.pointer, array.size)
    churn(cuda)
    oversub.evict(array)
    array.check()


@pytest.mark.maps_host
def test_a_dead_block_outlasts_the_work_that_was_queued_on_it(cuda):
    start(device="16M", stall_timeout=6)
    source, target, stream = Array(cuda, seed=1), Array(cuda, seed=2), cuda.stream()
    cuda.synchronize()
    with cuda.blocked(stream):
        cuda.cuMemcpyDtoDAsync_v2(target.pointer, source.pointer, source.size, stream)
        gpu.BlockInUse(source.pointer, source.size)
        churn(cuda)
    target.seed = source.seed
    target.check()


@pytest.mark.both_drivers
def test_a_cache_that_is_copied_to_grow_keeps_every_byte(cuda):
    """Each block is given back, and handed out again, while the copy from it is still queued."""
    start(device="280M", host_room=200 * MiB, chunk_size="32M", kernels_of=cuda)
    size = 66 * MiB  # Launches on so much are timed, and may be tried over the bus.
    *cache, spare = [Array(cuda, size, seed=1000 * index) for index in range(11)]
    in_use = {array: gpu.BlockInUse(array.pointer, size) for array in cache}
    gpu.BlockInUse(spare.pointer, size)
    for _ in range(4):
        for index, old in enumerate(cache):
            in_use[spare] = gpu.BlockInUse(spare.pointer, size)
            cuda.launch("copy_table", spare.pointer, old.pointer, size // 8, grid=Arrays.GRID)
            del in_use[old]
            spare.seed = old.seed
            spare.add()
            cache[index], spare = spare, old
    assert settle().moved.from_spill > 8 * size
    for array in cache:
        array.check()
