"""What orders work, and what does not."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.abi import LEGACY_STREAM, PER_THREAD_STREAM, Status
from support.cuda import OUT, MiB

pytestmark = [pytest.mark.both_drivers, pytest.mark.shared_process]


def test_work_is_pending_until_it_has_run(cuda):
    stream = cuda.stream()
    with cuda.blocked(stream):
        event = cuda.record(stream)
        assert cuda.status.cuStreamQuery(stream) == Status.NOT_READY
        assert cuda.status.cuEventQuery(event) == Status.NOT_READY
    cuda.cuEventSynchronize(event)
    assert cuda.status.cuEventQuery(event) == Status.SUCCESS


def test_an_event_never_recorded_is_complete(cuda):
    event = cuda.cuEventCreate(OUT, 2)
    cuda.cuStreamWaitEvent(0, event, 0)
    assert cuda.status.cuEventQuery(event) == Status.SUCCESS


def test_a_non_blocking_stream_overtakes_the_legacy_one(cuda):
    data, host, stream = cuda.alloc(MiB), cuda.pinned(MiB), cuda.stream()
    with cuda.blocked(0):
        cuda.fill(data, MiB, 1, stream)
        cuda.cuMemcpyAsync(host, data, MiB, stream)
        cuda.synchronize(stream)
        assert cuda.status.cuStreamQuery(0) == Status.NOT_READY
    assert cuda.mismatches(host, MiB, 1) == 0


@pytest.mark.parametrize("legacy_first", [False, True])
@pytest.mark.parametrize("per_thread", [False, True])
def test_the_legacy_stream_and_blocking_streams_wait_for_each_other(cuda, legacy_first, per_thread):
    data = cuda.alloc(MiB)
    other = PER_THREAD_STREAM if per_thread else cuda.stream(blocking=True)
    first, second = (LEGACY_STREAM, other) if legacy_first else (other, LEGACY_STREAM)
    with cuda.blocked(first):
        cuda.fill(data, MiB, 1, first)
        cuda.add(data, MiB, 1, second)
        assert cuda.status.cuStreamQuery(second) == Status.NOT_READY
    assert cuda.mismatches(data, MiB, 2, second) == 0


def test_each_thread_has_its_own_default_stream_in_the_ptsz_forms(cuda):
    data, host = cuda.alloc(MiB), cuda.pinned(MiB)

    def in_thread():
        cuda.start()
        cuda.launch("fill", data, MiB // 4, 1, via="cuLaunchKernel_ptsz")
        cuda.cuMemcpyAsync_ptsz(host, data, MiB, 0)
        cuda.synchronize(PER_THREAD_STREAM)

    with ThreadPoolExecutor(1) as pool, cuda.blocked(PER_THREAD_STREAM):
        pool.submit(in_thread).result()
        assert cuda.status.cuStreamQuery_ptsz(0) == Status.NOT_READY
    assert cuda.mismatches(host, MiB, 1) == 0


def test_a_wait_keeps_the_record_that_it_saw(cuda):
    data, first, second, idle = cuda.alloc(MiB), cuda.stream(), cuda.stream(), cuda.stream()
    with cuda.blocked(first):
        cuda.fill(data, MiB, 1, first)
        event = cuda.record(first)
        cuda.cuStreamWaitEvent(second, event, 0)
        cuda.add(data, MiB, 1, second)
        cuda.cuEventRecord(event, idle)
        cuda.cuEventDestroy_v2(event)
        assert cuda.status.cuStreamQuery(second) == Status.NOT_READY
    assert cuda.mismatches(data, MiB, 2, second) == 0


def test_an_event_outlives_its_destroyed_stream(cuda):
    data, stream = cuda.alloc(MiB), cuda.stream()
    with cuda.blocked(stream):
        cuda.fill(data, MiB, 1, stream)
        event = cuda.record(stream)
        cuda.cuStreamDestroy_v2(stream)
        assert cuda.status.cuEventQuery(event) == Status.NOT_READY
    cuda.cuEventSynchronize(event)
    assert cuda.mismatches(data, MiB, 1) == 0


def test_another_thread_can_fence_a_stream(cuda):
    stream = cuda.stream()
    with ThreadPoolExecutor(1, initializer=cuda.start) as pool, cuda.blocked(stream):
        event = pool.submit(cuda.record, stream).result()
        assert cuda.status.cuEventQuery(event) == Status.NOT_READY
    cuda.cuEventSynchronize(event)


def test_a_stream_waits_for_and_writes_host_words(cuda):
    stream, words = cuda.stream(), (ctypes.c_uint32 * 2).from_address(cuda.pinned(8))
    cuda.cuStreamWaitValue32_v2(stream, ctypes.addressof(words), 5, 0)
    try:
        cuda.cuStreamWriteValue32_v2(stream, ctypes.addressof(words) + 4, 9, 0)
        assert cuda.status.cuStreamQuery(stream) == Status.NOT_READY
    finally:
        cuda.set_flag(ctypes.addressof(words), 6)
    cuda.synchronize(stream)
    assert words[1] == 9


def test_a_host_function_runs_in_stream_order(cuda):
    stream, word, seen = cuda.stream(), cuda.pinned(4), []
    function = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint32))(lambda p: seen.append(p[0]))
    cuda.fill(word, 4, 1, stream)
    cuda.cuLaunchHostFunc(stream, function, word)
    cuda.fill(word, 4, 2, stream)
    cuda.synchronize(stream)
    assert seen == [1]
