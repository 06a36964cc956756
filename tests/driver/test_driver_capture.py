"""What a stream capture records, and what spoils it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import abi
from support.abi import Status
from support.cuda import OUT, MiB

pytestmark = [pytest.mark.both_drivers, pytest.mark.shared_process]


def during_capture(cuda, stream, action, mode=abi.CAPTURE_GLOBAL):
    """What `action` returned, and the status with which the capture then ended."""
    cuda.kernel("fill")
    cuda.cuStreamBeginCapture_v2(stream, mode)
    try:
        result = action()
    finally:
        ended = cuda.status.cuStreamEndCapture(stream, OUT)
    return result, ended


def in_thread(cuda, action, mode=abi.CAPTURE_GLOBAL):
    def body():
        cuda.cuCtxSetCurrent(cuda.context)
        cuda.cuThreadExchangeStreamCaptureMode(OUT(mode))
        return action()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(body).result()


def test_captured_work_runs_only_when_the_graph_does(cuda):
    data, stream = cuda.alloc(MiB), cuda.stream()
    cuda.fill(data, MiB, 0, stream)
    graph = cuda.instantiate(cuda.capture(stream, lambda: cuda.add(data, MiB, 1, stream)))
    assert cuda.mismatches(data, MiB, 0, stream) == 0
    cuda.cuGraphLaunch(graph, stream)
    cuda.cuGraphLaunch(graph, stream)
    assert cuda.mismatches(data, MiB, 2, stream) == 0


@pytest.mark.parametrize("call", ["allocate", "query an event"])
@pytest.mark.parametrize(
    ("capture_mode", "thread_mode", "allowed"),
    [
        (abi.CAPTURE_GLOBAL, abi.CAPTURE_GLOBAL, False),
        (abi.CAPTURE_GLOBAL, abi.CAPTURE_RELAXED, True),
        (abi.CAPTURE_THREAD_LOCAL, abi.CAPTURE_GLOBAL, True),
    ],
)
def test_another_threads_unsafe_call(cuda, call, capture_mode, thread_mode, allowed):
    event = cuda.record(cuda.stream())
    cuda.synchronize()
    action = {
        "allocate": lambda: cuda.status.cuMemAlloc_v2(OUT, MiB),
        "query an event": lambda: cuda.status.cuEventQuery(event),
    }[call]
    statuses = during_capture(
        cuda, cuda.stream(), lambda: in_thread(cuda, action, thread_mode), capture_mode
    )
    assert statuses == (
        (0, 0) if allowed else (Status.CAPTURE_UNSUPPORTED, Status.CAPTURE_INVALIDATED)
    )


def test_a_relaxed_thread_can_page_during_a_capture(cuda):
    size, side = 2 * MiB, cuda.stream()
    base = cuda.reserve(2 * size)

    def page():
        cuda.map(base, size, cuda.create(size))
        cuda.map(base + size, size, cuda.create(size, abi.HOST_NUMA))
        cuda.fill(base, size, 1, side)
        cuda.cuMemcpyAsync(base + size, base, size, side)
        cuda.cuEventSynchronize(cuda.record(side))
        cuda.synchronize(side)
        cuda.cuMemUnmap(base, size)

    _, ended = during_capture(
        cuda, cuda.stream(), lambda: in_thread(cuda, page, abi.CAPTURE_RELAXED)
    )
    assert ended == Status.SUCCESS
    assert cuda.mismatches(base + size, size, 1) == 0


def test_no_mode_allows_synchronising_the_context(cuda):
    statuses = during_capture(
        cuda, cuda.stream(), cuda.status.cuCtxSynchronize, abi.CAPTURE_RELAXED
    )
    assert statuses == (Status.CAPTURE_UNSUPPORTED, Status.CAPTURE_INVALIDATED)


def test_no_mode_allows_querying_the_capturing_stream(cuda):
    stream = cuda.stream()
    statuses = during_capture(
        cuda, stream, lambda: cuda.status.cuStreamQuery(stream), abi.CAPTURE_RELAXED
    )
    assert statuses == (Status.CAPTURE_UNSUPPORTED, Status.CAPTURE_INVALIDATED)


@pytest.mark.parametrize("blocking", [False, True])
def test_the_legacy_stream_spoils_the_capture_of_a_blocking_stream(cuda, blocking):
    event = cuda.record()
    statuses = during_capture(
        cuda, cuda.stream(blocking), lambda: cuda.status.cuEventRecord(event, 0)
    )
    assert statuses == (
        (Status.CAPTURE_IMPLICIT, Status.CAPTURE_INVALIDATED) if blocking else (0, 0)
    )


def test_asking_about_the_legacy_stream_spoils_nothing(cuda):
    statuses = during_capture(
        cuda, cuda.stream(blocking=True), lambda: cuda.status.cuStreamIsCapturing(0, OUT)
    )
    assert statuses == (Status.CAPTURE_IMPLICIT, Status.SUCCESS)


def test_an_event_recorded_in_a_capture_is_no_fence(cuda):
    stream = cuda.stream()
    queried, _ = during_capture(
        cuda, stream, lambda: cuda.status.cuEventQuery(cuda.record(stream)), abi.CAPTURE_RELAXED
    )
    assert queried == Status.CAPTURED_EVENT


def test_a_capture_cannot_wait_for_outside_work(cuda):
    stream, outside = cuda.stream(), cuda.stream()
    with cuda.blocked(outside):
        event = cuda.record(outside)
        waited, _ = during_capture(
            cuda, stream, lambda: cuda.status.cuStreamWaitEvent(stream, event, 0)
        )
    assert waited == Status.CAPTURE_ISOLATION


@pytest.mark.parametrize("rejoin", [False, True])
def test_a_stream_joins_a_capture_by_an_event_and_must_rejoin(cuda, rejoin):
    data, origin, side = cuda.alloc(MiB), cuda.stream(), cuda.stream()

    def fork():
        before = cuda.cuStreamIsCapturing(side, OUT)
        cuda.cuStreamWaitEvent(side, cuda.record(origin), 0)
        cuda.fill(data, MiB, 1, side)
        if rejoin:
            cuda.cuStreamWaitEvent(origin, cuda.record(side), 0)
        return before, cuda.cuStreamIsCapturing(side, OUT)

    capturing, ended = during_capture(cuda, origin, fork)
    assert capturing == (0, 1)
    assert ended == (Status.SUCCESS if rejoin else Status.CAPTURE_UNJOINED)
