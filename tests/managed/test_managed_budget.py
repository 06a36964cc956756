"""Every managed byte is in the host budget from before its allocation until its free."""

import ctypes
import os

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, CudaError, MiB, pattern
from support.managed import allocate_managed, start_managed
from support.paging import Array, Arrays, Background, said, settle

import oversub
from oversub._native import gpu, host

SIZE = 8 * MiB


def charged():
    return host.usage().host.charged


def is_managed(cuda, pointer):
    return cuda.cuPointerGetAttribute(OUT, abi.POINTER_IS_MANAGED, pointer) == 1


def until_refused(allocate):
    """What `allocate` gave before it ran out of memory."""
    given = []
    with pytest.raises(CudaError) as refusal:
        while len(given) < 64:
            given.append(allocate())
    assert refusal.value.status == Status.OUT_OF_MEMORY
    return given


@pytest.mark.both_drivers
def test_the_cpu_can_touch_an_array(cuda):
    start_managed(cuda)
    array = Array(cuda, SIZE, seed=1)
    cuda.synchronize()
    assert ctypes.string_at(array.pointer, SIZE) == pattern(SIZE // 4, seed=1)
    ctypes.memmove(array.pointer, pattern(SIZE // 4, seed=5), SIZE)
    array.check(added=4)
    assert oversub.stats().allocated == charged() == gpu.allocation_size(array.pointer) == SIZE
    array.free()
    assert oversub.stats().allocated == charged() == 0


@pytest.mark.both_drivers
def test_past_the_budget_it_is_refused_with_the_reason(cuda):
    start_managed(cuda, host_room=64 * MiB, overflow="refuse")
    arrays = until_refused(lambda: Array(cuda, SIZE))
    assert "managed memory" in (reason := gpu.take_refusal()) and "--host-budget" in reason
    assert 48 * MiB <= charged() == len(arrays) * SIZE <= 80 * MiB
    for array in arrays:
        array.check()
    assert oversub.stats().host.peak <= oversub.stats().host.limit
    if cuda.simulated:
        assert 0 < cuda.counter("managed_host_bytes") <= cuda.counter("managed_peak") == charged()
    arrays.pop().free()
    Array(cuda, SIZE).check()


def test_a_budget_that_is_raised_takes_effect(cuda):
    start_managed(cuda, host_room=64 * MiB, overflow="refuse")
    until_refused(lambda: cuda.alloc(SIZE))
    oversub.start(host_budget=oversub.stats().host.limit + 32 * MiB)
    assert 3 <= len(until_refused(lambda: cuda.alloc(SIZE))) <= 4


def test_memory_that_is_not_in_ram_yet_does_not_raise_an_automatic_limit(cuda):
    start_managed(cuda, host_room=64 * MiB, overflow="refuse")
    oversub.launch.lifecycle._running._governor.stop()
    limit = oversub.stats().host.limit

    def allocate():
        # What the governor finds while the machine's available memory does not fall.
        host.set_host_limits(limit + charged(), 2**40, 2**40, 10, b"available memory")
        return cuda.alloc(SIZE)

    assert 48 * MiB <= len(until_refused(allocate)) * SIZE <= 80 * MiB


def test_threads_cannot_pass_the_budget_together(cuda):
    start_managed(cuda, host_room=64 * MiB, overflow="refuse")
    threads = [Background(cuda, lambda: until_refused(lambda: cuda.alloc(SIZE))) for _ in range(4)]
    count = sum(len(thread.result()) for thread in threads)
    assert 0 < cuda.counter("managed_peak") == count * SIZE <= 80 * MiB


@pytest.mark.both_drivers
@pytest.mark.environment(SIM_DEVICE_MEMORY="48M")
def test_overflow_goes_on_in_paged_memory_and_reaches_the_disk(cuda):
    start_managed(cuda, host_room=96 * MiB)
    first = [Array(cuda, SIZE, seed=index) for index in range(8)]
    later = Arrays(cuda, count=20, size=SIZE)
    for _ in range(2):
        later.update_all()
        for array in first:
            array.add()
    later.check_all()
    for array in first:
        array.check()
    assert is_managed(cuda, first[0].pointer) and not is_managed(cuda, later.pointers[-1])
    stats = settle()
    assert stats.allocated == 28 * SIZE
    assert stats.moved.to_spill > 0 and stats.moved.from_spill > 0
    assert stats.device.limit <= 32 * MiB
    assert said().count("further arrays are in paged memory") == 1


@pytest.mark.both_drivers
@pytest.mark.parametrize("memory", ["paged", "managed"])
def test_the_programs_own_are_charged_and_refused(cuda, memory):
    start_managed(cuda, host_room=64 * MiB, memory=memory)
    pointers = until_refused(lambda: allocate_managed(cuda, SIZE))
    assert 48 * MiB <= charged() == len(pointers) * SIZE <= 80 * MiB
    assert cuda.status.cuMemAllocManaged(OUT, 2**64 - 1, 1) == Status.OUT_OF_MEMORY
    assert said().count("cannot allocate 8 MiB of managed memory") == 1
    for pointer in pointers:
        cuda.free(pointer)
    assert charged() == 0


def test_paged_data_goes_to_disk_to_make_room_for_the_programs_own(cuda):
    start_managed(cuda, device="16M", host_room=64 * MiB, memory="paged")
    arrays = Arrays(cuda, count=8, size=SIZE)
    arrays.check_all()
    allocate_managed(cuda, 48 * MiB)
    arrays.check_all()
    assert settle().moved.to_spill >= 16 * MiB


def test_a_call_that_fails_changes_no_charge(cuda):
    start_managed(cuda)
    cuda.fail("cuMemAllocManaged", Status.OUT_OF_MEMORY, times=2)
    assert cuda.status.cuMemAlloc_v2(OUT, SIZE) == Status.OUT_OF_MEMORY
    assert "cuMemAllocManaged failed" in gpu.take_refusal()
    assert cuda.status.cuMemAllocManaged(OUT, SIZE, 1) == Status.OUT_OF_MEMORY
    assert charged() == 0
    pointer = cuda.alloc(SIZE)
    assert cuda.status.cuMemFree_v2(pointer + 512) == Status.INVALID_VALUE
    cuda.fail("cuMemFree_v2", Status.UNKNOWN)
    assert cuda.status.cuMemFree_v2(pointer) == Status.UNKNOWN
    assert charged() == SIZE
    cuda.free(pointer)
    assert charged() == 0


@pytest.mark.parametrize("memory", ["paged", "managed"])
def test_the_end_of_a_context_refunds_what_was_in_it(cuda, memory):
    start_managed(cuda, memory=memory)
    allocate_managed(cuda, SIZE)
    Array(cuda, SIZE)
    cuda.cuDevicePrimaryCtxReset_v2(0)
    assert charged() == cuda.counter("managed_bytes") == 0
    cuda.start()
    Array(cuda, SIZE).check()


@pytest.mark.both_drivers
def test_stream_ordered_memory_is_pooled_without_waiting(cuda):
    start_managed(cuda, overflow="refuse")
    stream, other = cuda.stream(), cuda.stream()
    first = cuda.cuMemAllocAsync(OUT, SIZE, stream)
    with cuda.blocked(stream):
        cuda.cuMemFreeAsync(first, stream)
        assert cuda.cuMemAllocAsync(OUT, SIZE, other) != first
        assert cuda.cuMemAllocAsync(OUT, SIZE, stream) == first
    assert charged() == 2 * SIZE


def test_the_pool_is_emptied_before_anything_is_refused(cuda):
    start_managed(cuda, host_room=64 * MiB, overflow="refuse")
    stream = cuda.stream()
    for pointer in until_refused(lambda: cuda.cuMemAllocAsync(OUT, SIZE, stream)):
        cuda.fill(pointer, SIZE, seed=1, stream=stream)
        cuda.cuMemFreeAsync(pointer, stream)
    Array(cuda, 48 * MiB).check()
    assert cuda.counter("faults") == 0


def test_a_forked_child_leaves_it_alone(cuda):
    start_managed(cuda)
    array = Array(cuda, SIZE)
    if (child := os.fork()) == 0:
        cuda.status.cuMemFree_v2(array.pointer)
        oversub.evict(array)
        os._exit(oversub.stats().allocated != 0)
    assert os.waitpid(child, 0)[1] == 0
    array.check()
