"""Fences and waits: nothing moves under running work, and no wait in the hook is for ever."""

import contextlib
import ctypes
import functools
import threading
import time

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, CudaError, MiB
from support.paging import Array, Arrays, Background, evicted, said, settle, start, wait_until

from oversub._native import gpu

NO_CONTEXT = 0


def push_everything_out(cuda):
    """Needs all of a 16M budget, and so needs every earlier fence to pass."""
    whole = Array(cuda, 14 * MiB)
    cuda.synchronize(0)
    cuda.reset_counters()
    whole.add()
    cuda.synchronize(0)
    assert cuda.counter("bus_bytes") < MiB


def test_data_that_fits_costs_no_events_and_no_synchronisation(cuda):
    start(device="64M")
    stream = cuda.stream()
    arrays = [Array(cuda, stream=stream) for _ in range(4)]
    cuda.reset_counters()
    for array in arrays * 20:
        array.add(stream=stream)
        cuda.cuMemsetD8Async(array.pointer, 0, 0, stream)
    time.sleep(0.6)  # For the pager's own thread to have its turns.
    for name in ("event_records", "context_syncs", "cuStreamSynchronize", "cuMemMap"):
        assert cuda.counter(name) == 0, name


def test_paging_never_synchronises_the_context(cuda):
    start(device="16M", host_room=32 * MiB)
    arrays = Arrays(cuda, count=20, size=4 * MiB)
    arrays.check_all()
    cuda.free(arrays.pointers[0])
    assert settle().moved.from_spill > 0
    assert cuda.counter("context_syncs") == 0


@pytest.mark.both_drivers
@pytest.mark.parametrize("kind", ["live", "destroyed", "per thread"])
def test_queued_work_keeps_its_memory_while_finished_victims_make_way(cuda, kind):
    start(device="16M")
    array, others = Array(cuda), Arrays(cuda, count=6, size=4 * MiB)
    cuda.synchronize()
    busy, free = cuda.stream(), cuda.stream()
    gate = cuda.pinned(4)
    cuda.launch("spin", gate, 5 * 10**9, stream=busy, grid=1, block=1)

    def on_its_own_stream():
        cuda.cuStreamWaitEvent(abi.PER_THREAD_STREAM, cuda.record(busy), 0)
        array.add(via="cuLaunchKernel_ptsz")

    if kind == "per thread":
        Background(cuda, on_its_own_stream).result()
    else:
        array.add(stream=busy)
    if kind == "destroyed":
        cuda.cuStreamDestroy_v2(busy)
    for pointer in others.pointers * 2:
        cuda.launch("add", pointer, others.size // 4, 0, stream=free, grid=others.GRID)
    cuda.synchronize(free)
    cuda.set_flag(gate)
    array.check()
    others.check_all()


@pytest.mark.environment(SIM_DEVICE_COUNT=2)
@pytest.mark.parametrize("call", ["destroy", "free"])
@pytest.mark.parametrize("context", ["none", "another"])
def test_fences_pass_whatever_context_the_calling_thread_has(cuda, call, context):
    start(device="16M", stall_timeout=6)
    stream = cuda.stream()
    array, spare = Array(cuda, stream=stream), cuda.alloc(2 * MiB)
    other = cuda.cuDevicePrimaryCtxRetain(OUT, 1) if context == "another" else NO_CONTEXT
    act = {"destroy": lambda: cuda.cuStreamDestroy_v2(stream), "free": lambda: cuda.free(spare)}
    with cuda.blocked(stream):
        thread = Background(cuda, act[call], other)
        time.sleep(0.1)
    thread.result()
    push_everything_out(cuda)
    array.check()


@pytest.mark.environment(SIM_DEVICE_COUNT=2)
def test_a_stream_may_be_first_used_while_another_gpu_is_current(cuda):
    start(device="16M", stall_timeout=6)
    array, stream, staged = Array(cuda), cuda.stream(), cuda.pinned(8)
    other = cuda.cuDevicePrimaryCtxRetain(OUT, 1)
    copy = functools.partial(cuda.cuMemcpyDtoHAsync_v2, staged, array.pointer, 8, stream)
    Background(cuda, copy, other).result()
    push_everything_out(cuda)
    array.check()


@pytest.mark.parametrize("uses_paged_memory", [False, True])
def test_another_contexts_work_and_end_do_not_disturb_paging(cuda, uses_paged_memory):
    start(device="16M", stall_timeout=6)
    array = Array(cuda)
    cuda.synchronize()

    def visit():
        context = cuda.cuCtxCreate_v2(OUT, 0, 0)
        cuda.reset_counters()
        if uses_paged_memory:
            array.add()
        else:
            Array(cuda)
            assert cuda.counter("event_records") == 0
        cuda.synchronize()
        cuda.cuCtxDestroy_v2(context)

    Background(cuda, visit).result()
    push_everything_out(cuda)
    array.check()


def test_another_context_may_come_back_under_the_same_handle(cuda):
    start(device="16M", stall_timeout=6)
    paged = cuda.cuCtxCreate_v2(OUT, 0, 0)
    array = Array(cuda)
    cuda.synchronize()
    for _ in range(2):
        cuda.start()
        array.add()
        cuda.synchronize()
        cuda.cuDevicePrimaryCtxReset_v2(0)
    cuda.start()
    array.add()
    cuda.synchronize()
    cuda.cuCtxSetCurrent(paged)
    push_everything_out(cuda)
    array.check()


@pytest.mark.maps_host
def test_a_victim_that_waits_for_this_very_launch_leaves_it_the_bus(cuda):
    start(device="16M", stall_timeout=6)
    [gated], waiting, opening = evicted(cuda), cuda.stream(), cuda.stream()
    victim, gate = Array(cuda, 14 * MiB), cuda.pinned(8)
    cuda.synchronize()
    cuda.launch("hold", victim.pointer, gate, stream=waiting, grid=256)
    gated.add(stream=opening)
    cuda.cuStreamWriteValue32_v2(opening, gate, 1, 0)
    gated.check()
    victim.check()
    assert cuda.counter("bus_bytes") >= gated.size


@pytest.mark.maps_host
def test_a_victim_that_waits_for_the_gil_does_not_deadlock(cuda):
    start(device="16M", stall_timeout=6)
    [array], stream = evicted(cuda), cuda.stream()
    victim = Array(cuda, 14 * MiB)
    cuda.synchronize()
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: time.sleep(0.2))
    cuda.cuLaunchHostFunc(stream, callback, None)
    victim.add(stream=stream)
    holding_the_gil = ctypes.PyDLL("libcuda.so.1")
    assert holding_the_gil.cuMemsetD8Async(OUT(array.pointer), 9, OUT(4), OUT(cuda.stream())) == 0
    victim.check()
    assert cuda.download(array.pointer, 4) == b"\x09" * 4


def hold_all_memory(cuda, stream):
    """A queued kernel names all that GPU and host memory hold. Returns another array and a gate."""
    array, gate = Array(cuda, 24 * MiB), cuda.pinned(8)
    victim = Array(cuda, gpu.operand_capacity() - 8 * MiB)
    cuda.synchronize()
    cuda.launch("hold", victim.pointer, gate, stream=stream, grid=256)
    return array, gate


@pytest.mark.maps_host
def test_with_no_way_out_the_launch_is_cancelled_and_everything_later_fails(cuda):
    start(device="16M", host_room=40 * MiB, stall_timeout=1.5)
    waiting, stream, event, small = cuda.stream(), cuda.stream(), cuda.record(), cuda.alloc(8)
    pinned = cuda.pinned(8)
    array, gate = hold_all_memory(cuda, waiting)
    with pytest.raises(CudaError) as cancelled:
        array.add(stream=stream)
    assert cancelled.value.status == Status.OUT_OF_MEMORY
    assert "It may be waiting for this very operation" in said()
    cuda.set_flag(gate)
    buffer = ctypes.create_string_buffer(8)
    called = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(called.append)
    statuses = {
        cuda.status.cuLaunchHostFunc(stream, callback, None),
        cuda.status.cuLaunchHostFunc_v2(stream, callback, None, 0),
        cuda.status.cuStreamAddCallback(stream, callback, None, 0),
        cuda.status.cuStreamAddCallback_ptsz(0, callback, None, 0),
        cuda.status.cuCtxSynchronize(),
        cuda.status.cuStreamSynchronize(stream),
        cuda.status.cuStreamSynchronize_ptsz(0),
        cuda.status.cuStreamQuery(stream),
        cuda.status.cuEventSynchronize(event),
        cuda.status.cuEventQuery(event),
        cuda.status.cuMemcpyDtoH_v2(buffer, array.pointer, 8),
        cuda.status.cuMemcpyDtoHAsync_v2(buffer, small, 8, stream),
        Background(cuda, cuda.status.cuCtxSynchronize).result(),
        cuda.status.cuEventElapsedTime_v2(OUT, event, event),
        cuda.status.cuMemFree_v2(array.pointer),
        cuda.status.cuMemFree_v2(small),
        cuda.status.cuMemFreeHost(pinned),
    }
    assert statuses == {Status.OUT_OF_MEMORY}
    assert (buffer.raw, called) == (bytes(8), [])
    assert said().count("cancelled") == 1
    assert cuda.counter("faults") == 0


@pytest.mark.parametrize("work", ["kernel", "host function"])
def test_a_free_waits_for_earlier_work_however_long_that_takes(cuda, work):
    start(device="16M", stall_timeout=0.1)
    array, stream, go = Array(cuda), cuda.stream(), threading.Event()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: go.wait() and None)
    with contextlib.ExitStack() as running:
        if work == "kernel":
            running.enter_context(cuda.blocked(stream))
        else:
            running.callback(go.set)
            cuda.cuLaunchHostFunc(stream, function, None)
        freeing = Background(cuda, array.free)
        freeing.join(1)
        assert freeing.is_alive()
    freeing.result()
    assert cuda.status.cuStreamQuery(stream) == Status.SUCCESS


def test_a_free_reports_the_fault_of_earlier_work(cuda):
    start(device="16M")
    array = Array(cuda)
    cuda.launch("add", 1 << 40, 1, 1)
    assert cuda.status.cuMemFree_v2(array.pointer) == Status.ILLEGAL_ADDRESS


@pytest.mark.maps_host
def test_a_waiting_launch_holds_no_lock_that_other_threads_need(cuda):
    start(device="16M", host_room=40 * MiB)
    array, gate = hold_all_memory(cuda, cuda.stream())
    stalled = settle().stalled_seconds
    waiter = Background(cuda, lambda: array.add(stream=cuda.stream()))
    wait_until(lambda: settle().stalled_seconds > stalled + 0.2)
    cuda.alloc(2 * MiB)
    cuda.cuStreamWriteValue32_v2(cuda.stream(), gate, 1, 0)
    waiter.result()
    array.check()


@pytest.mark.maps_host
def test_an_operand_may_be_freed_while_a_launch_waits_for_it(cuda):
    start(device="16M", host_room=40 * MiB)
    array, gate = hold_all_memory(cuda, cuda.stream())
    stalled = settle().stalled_seconds
    waiter = Background(
        cuda, lambda: cuda.launch("add", array.pointer, 0, 1, stream=cuda.stream(), grid=256)
    )
    wait_until(lambda: settle().stalled_seconds > stalled + 0.2)
    cuda.cuMemFreeAsync(array.pointer, cuda.stream())
    waiter.result()
    cuda.set_flag(gate)
    cuda.synchronize()
    settle()


@pytest.mark.maps_host
def test_operands_that_cannot_be_in_memory_together_are_an_explained_error(cuda):
    start(device="16M", host_room=40 * MiB, stall_timeout=6)
    Array(cuda).free()
    size = gpu.operand_capacity()
    first, second = (cuda.alloc(size - 8 * MiB) for _ in range(2))
    with pytest.raises(CudaError):
        cuda.launch("add_shared", first, second, size // 8, 1)
    assert "they must fit in GPU and host memory together" in said()
    assert cuda.status.cuCtxSynchronize() == Status.OUT_OF_MEMORY
