"""Allocating and freeing: every form is paged, memory really returns, and refusals explain."""

import ctypes
import random
import re

import pytest
from support.abi import Status
from support.cuda import OUT, CudaError, MiB
from support.paging import Array, Arrays, Background, evicted, settle, start, wait_until

import oversub
from oversub._native import gpu


def allocate_until_refused(cuda, size):
    arrays = []
    with pytest.raises(CudaError) as refusal:
        while len(arrays) < 200:
            arrays.append(Array(cuda, size, seed=len(arrays)))
    assert str(refusal.value) == f"cuMemAlloc_v2: {Status.OUT_OF_MEMORY!r}"
    return arrays


@pytest.mark.both_drivers
def test_every_form_of_allocation_is_paged(cuda):
    start(device="16M")
    size, stream = 8 * MiB, cuda.stream(blocking=True)
    pitched, pitch = cuda.cuMemAllocPitch_v2(OUT, OUT, 1000, size // 1024, 4)
    assert pitch == 1024
    pointers = [
        cuda.alloc(size),
        pitched,
        cuda.cuMemAllocAsync(OUT, size, stream),
        cuda.cuMemAllocAsync_ptsz(OUT, size, 0),
        cuda.cuMemAllocFromPoolAsync(OUT, size, cuda.cuDeviceGetDefaultMemPool(OUT, 0), stream),
    ]
    arrays = [Array(cuda, size, seed, pointer=pointer) for seed, pointer in enumerate(pointers)]
    assert settle().allocated == 5 * size
    for array in arrays:
        array.check()
    cuda.cuMemFreeAsync(pointers[0], stream)
    cuda.cuMemFreeAsync_ptsz(pointers[1], 0)
    for pointer in pointers[2:]:
        cuda.free(pointer)
    wait_until(lambda: settle().allocated == 0)


@pytest.mark.both_drivers
def test_small_allocations_stay_with_the_driver_and_are_counted(cuda):
    start(device="64M")
    cuda.free(cuda.alloc(2 * MiB))
    before = settle().device.used
    pointers = [cuda.alloc(MiB) for _ in range(8)]
    assert (settle().allocated, settle().device.used) == (0, before + 8 * MiB)
    for pointer in pointers:
        cuda.free(pointer)
    assert settle().device.used == before


@pytest.mark.both_drivers
def test_allocations_have_gaps_and_addresses_are_reused_last(cuda):
    start(device="16M")
    spans = []
    for _ in range(20):
        spans.append(pointer := cuda.alloc(4 * MiB))
        assert pointer % (2 * MiB) == 0
        cuda.free(pointer)
    assert all(spans[index] + 4 * MiB < spans[index + 1] for index in range(19))


@pytest.mark.maps_host
def test_chunks_are_backed_at_once_within_the_budget_and_on_first_use_beyond(cuda):
    start(device="16M")
    cuda.alloc(8 * MiB)
    assert cuda.counter("device_bytes") >= 8 * MiB
    cuda.alloc(64 * MiB)
    assert cuda.counter("device_bytes") <= 16 * MiB
    assert cuda.counter("host_bytes") < 2 * MiB


@pytest.mark.parametrize("order", ["forwards", "backwards", "shuffled"])
def test_freeing_returns_the_memory_of_every_tier(cuda, order):
    start(device="16M", host_room=32 * MiB, chunk_size="4M")
    arrays = [Array(cuda, (2 + index % 4 * 2) * MiB + 4 * index) for index in range(16)]
    assert settle().spill.used > 0
    if order == "backwards":
        arrays.reverse()
    if order == "shuffled":
        random.Random(1).shuffle(arrays)
    for array in arrays:
        array.check()
        array.free()
    assert settle().allocated == 0
    wait_until(lambda: settle().spill.used == 0 and cuda.counter("device_bytes") <= 2 * MiB)
    wait_until(lambda: cuda.counter("host_bytes") <= 9 * MiB)  # Two spare chunks.


@pytest.mark.maps_host
def test_no_order_of_frees_makes_a_request_fail_that_the_budgets_hold(cuda):
    start(device="16M", host_room=64 * MiB, spill_budget=0, chunk_size="4M")
    small = allocate_until_refused(cuda, 2 * MiB)
    for array in small[::2]:
        array.free()
    # The process's own size moves the limit a little.
    large = Array(cuda, (len(small[::2]) * 2 - 10) * MiB)
    for array in [large, *small[1::2]]:
        array.check()


@pytest.mark.parametrize("spill_budget", [0, "24M"])
def test_a_refusal_explains_itself_and_the_program_goes_on(cuda, spill_budget):
    start(device="16M", host_room=48 * MiB, spill_budget=spill_budget, chunk_size="4M")
    arrays = allocate_until_refused(cuda, 4 * MiB)
    assert re.fullmatch(
        r"cannot allocate 4 MiB\. \d+ MiB is allocated; GPU \d+ MiB of 16 MiB, host .* of .*, "
        r"spill file .*\. .*--host-budget.*(\n.*)+",
        gpu.take_refusal(),
    )
    assert gpu.take_refusal() == ""
    for array in arrays:
        array.add()
    for array in arrays:
        array.check()
    for array in arrays[:4]:
        array.free()
    Array(cuda).check()
    assert settle().spill.peak <= settle().spill.limit


@pytest.mark.both_drivers
@pytest.mark.maps_host
def test_absurd_sizes_are_refused_at_once(cuda):
    start(device="16M", host_room=64 * MiB)
    for size in (1 << 30, 1 << 50, 2**63, 2**64 - 1):
        assert cuda.status.cuMemAlloc_v2(OUT, size) == Status.OUT_OF_MEMORY
        assert "must fit in GPU and host memory" in gpu.take_refusal()
    assert cuda.status.cuMemAllocPitch_v2(OUT, OUT, 1 << 40, 1 << 20, 4) == Status.OUT_OF_MEMORY
    assert settle().allocated == 0


def test_the_largest_array_that_is_granted_can_be_used(cuda):
    start(device="32M", host_room=72 * MiB, chunk_size="16M")
    pointer = OUT()
    for size in range(160 * MiB, 0, -2 * MiB):
        if cuda.status.cuMemAlloc_v2(pointer, size) == Status.SUCCESS:
            break
    Array(cuda, size, pointer=pointer.value).check()


@pytest.mark.both_drivers
def test_a_bad_free_is_an_error_and_harms_nothing(cuda):
    start(device="16M")
    kept, freed = evicted(cuda, 2)
    freed.free()
    for pointer in (freed.pointer, kept.pointer + 512, kept.pointer + kept.size):
        assert cuda.status.cuMemFree_v2(pointer) == Status.INVALID_VALUE
    kept.check()


def test_a_plain_free_waits_for_all_earlier_work_as_the_drivers_does(cuda):
    start(device="16M", stall_timeout=6)
    array, stream = Array(cuda), cuda.stream()
    with cuda.blocked(stream):
        freeing = Background(cuda, array.free)
        freeing.join(timeout=1)  # Twice as long as the pager waits for a victim.
        assert freeing.is_alive()
    freeing.result()
    assert settle().allocated == 0


@pytest.mark.maps_host
def test_a_free_in_stream_order_leaves_queued_work_its_memory(cuda):
    start(device="16M", stall_timeout=6)
    array, stream, result = Array(cuda), cuda.stream(), cuda.pinned(8)
    cuda.synchronize()
    with cuda.blocked(stream):
        array.launch("check", array.seed, result, stream=stream)
        cuda.cuMemFreeAsync(array.pointer, stream)
        Arrays(cuda, count=6, size=4 * MiB).check_all()  # They would like its memory.
        assert settle().allocated == 28 * MiB
    cuda.synchronize()
    assert ctypes.c_uint64.from_address(result).value == 0
    wait_until(lambda: settle().allocated == 24 * MiB)


@pytest.mark.environment(SIM_DEVICE_MEMORY="64M")
@pytest.mark.parametrize("form", ["plain", "pitched", "ordered", "mapped"])
def test_chunks_give_way_when_the_driver_needs_memory(cuda, form):
    start(device="64M")
    arrays = Arrays(cuda, count=16, size=4 * MiB)
    cuda.synchronize()
    # Up to half of the budget is set aside for counted memory, so this takes more than that.
    allocate = {
        "plain": lambda: cuda.alloc(MiB),
        "pitched": lambda: cuda.cuMemAllocPitch_v2(OUT, OUT, 1024, 1024, 4),
        "ordered": lambda: cuda.cuMemAllocAsync(OUT, MiB, 0),
        "mapped": lambda: cuda.create(2 * MiB),
    }[form]
    for _ in range(10 if form == "mapped" else 40):
        allocate()
    arrays.check_all()


@pytest.mark.environment(SIM_DEVICE_MEMORY="64M")
def test_memory_that_someone_else_takes_is_done_without(cuda):
    start(device="64M")
    arrays = Arrays(cuda, count=2, size=4 * MiB)
    cuda.cuCtxCreate_v2(OUT, 0, 0)
    cuda.alloc(40 * MiB)
    cuda.cuCtxSetCurrent(cuda.context)
    more = Arrays(cuda, count=10, size=4 * MiB)
    more.check_all()
    arrays.check_all()
    assert settle().device.limit < 32 * MiB


def test_pinning_past_the_host_budget_is_refused(cuda):
    start(device="16M", host_room=32 * MiB)
    assert cuda.status.cuMemHostAlloc(OUT, 256 * MiB, 0) == Status.OUT_OF_MEMORY
    assert "Raise --host-budget" in gpu.take_refusal()
    assert cuda.counter("host_peak") < MiB
    cuda.pinned(4 * MiB)


def allocate_from(library, cuda):
    start(device="64M")
    assert ctypes.CDLL(library).allocate(ctypes.byref(OUT()), OUT(8 * MiB)) == 0
    stats = oversub.stats()
    return stats.allocated, stats.device.used >= 8 * MiB


@pytest.mark.parametrize(("file", "paged"), [("libnccl.so.2", 0), ("libother.so", 8 * MiB)])
def test_communication_libraries_keep_the_drivers_memory(run, stand_in, sim_folder, file, paged):
    library = stand_in("allocating_library", file, sim_folder / "libcuda.so")
    assert run(allocate_from, library).value == (paged, True)
