"""What oversub assumes of a driver's managed memory."""

import ctypes

import pytest
from support import abi
from support.cuda import OUT, MiB, pattern
from support.managed import allocate_managed, on_device

HOST, GPU = -1, 0
HOST_LOCATION, GPU_LOCATION = 2, 1  # CUmemLocation, by value, with an id of 0.
READ_MOSTLY, UNSET_READ_MOSTLY, PREFERRED, _, ACCESSED_BY = range(1, 6)
SIZE = 8 * MiB


def filled(cuda):
    data = allocate_managed(cuda, SIZE)
    cuda.fill(data, SIZE, seed=1)
    cuda.synchronize()
    return data


@pytest.mark.both_drivers
def test_both_processors_see_the_same_bytes_through_each_form_of_each_call(cuda):
    data = filled(cuda)
    assert cuda.cuPointerGetAttribute(OUT, abi.POINTER_IS_MANAGED, data) == 1
    cuda.cuMemPrefetchAsync(data, SIZE, HOST, 0)
    cuda.cuMemAdvise(data, SIZE, READ_MOSTLY, GPU)
    cuda.cuMemPrefetchAsync_v2(data, SIZE, GPU_LOCATION, 0, 0)
    cuda.add(data, SIZE, 2)
    cuda.cuMemAdvise_v2(data, SIZE, PREFERRED, HOST_LOCATION)
    cuda.cuMemAdvise_v2(data, SIZE, UNSET_READ_MOSTLY, GPU_LOCATION)
    cuda.synchronize()
    assert ctypes.string_at(data, SIZE) == pattern(SIZE // 4, seed=3)


def test_host_pages_are_kept_until_the_free(cuda):
    data = filled(cuda)
    assert cuda.counter("managed_host_bytes") == 0
    cuda.cuMemPrefetchAsync(data, SIZE, HOST, 0)
    cuda.cuMemPrefetchAsync(data, SIZE, GPU, 0)
    assert on_device(cuda, data, SIZE) == cuda.counter("managed_host_bytes") == SIZE
    cuda.free(data)
    assert cuda.counter("managed_host_bytes") == 0


@pytest.mark.environment(SIM_DEVICE_MEMORY="16M")
def test_what_came_longest_ago_is_evicted_however_much_it_is_used(cuda):
    oldest, newer = filled(cuda), filled(cuda)
    cuda.add(oldest, SIZE, 1)
    newest = filled(cuda)
    assert [on_device(cuda, each, SIZE) for each in (oldest, newer, newest)] == [0, SIZE, SIZE]


@pytest.mark.environment(SIM_DEVICE_MEMORY="16M")
def test_memory_that_data_has_left_is_not_free_but_is_reclaimed_first(cuda):
    oldest, newer = filled(cuda), filled(cuda)
    cuda.cuMemPrefetchAsync(newer, SIZE, HOST, 0)
    cuda.synchronize()
    assert cuda.cuMemGetInfo_v2(OUT, OUT)[0] == 0
    cuda.alloc(SIZE)
    assert on_device(cuda, oldest, SIZE) == SIZE


def test_advice_can_keep_data_on_the_host(cuda):
    data = filled(cuda)
    cuda.cuMemAdvise(data, SIZE, PREFERRED, HOST)
    cuda.cuMemAdvise(data, SIZE, ACCESSED_BY, GPU)
    cuda.cuMemPrefetchAsync(data, SIZE, HOST, 0)
    assert cuda.mismatches(data, SIZE, seed=1) == 0
    assert on_device(cuda, data, SIZE) == 0
    assert cuda.counter("bus_bytes") == SIZE


def test_read_mostly_data_leaves_by_advice_and_not_by_prefetch(cuda):
    data = filled(cuda)
    cuda.cuMemAdvise(data, SIZE, READ_MOSTLY, GPU)
    cuda.cuMemPrefetchAsync(data, SIZE, HOST, 0)
    assert on_device(cuda, data, SIZE) == SIZE
    cuda.cuMemAdvise(data, SIZE, PREFERRED, HOST)
    cuda.cuMemAdvise(data, SIZE, UNSET_READ_MOSTLY, GPU)
    assert on_device(cuda, data, SIZE) == 0
    assert cuda.counter("migrated_to_host") == SIZE
