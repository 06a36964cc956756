"""The simulated driver's switches, counters and failures on demand."""

import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import abi, cupti
from support.abi import Status
from support.cuda import OUT, MiB


def test_the_nth_call_fails(cuda):
    cuda.fail("cuMemAlloc_v2", Status.UNKNOWN, nth=2, times=2)
    assert [cuda.status.cuMemAlloc_v2(OUT, 512) for _ in range(4)] == [0, 999, 999, 0]
    assert (cuda.counter("cuMemAlloc_v2"), cuda.counter("device_bytes")) == (4, 1024)


@pytest.mark.environment(SIM_FAIL="cuInit:1:100,cuDeviceGetCount:1:999:2")
def test_failures_can_be_planned_before_the_program_starts(bare_cuda):
    assert [bare_cuda.status.cuInit(0) for _ in range(2)] == [Status.NO_DEVICE, 0]
    assert [bare_cuda.status.cuDeviceGetCount(OUT) for _ in range(3)] == [999, 999, 0]


@pytest.mark.environment(SIM_DEVICE_MEMORY="8M", SIM_HOST_MEMORY="4M", SIM_DEVICE_COUNT=2)
def test_each_location_has_its_own_capacity(cuda):
    data, handle = cuda.alloc(4 * MiB), cuda.create(4 * MiB)
    cuda.create(4 * MiB, abi.HOST_NUMA)
    assert cuda.cuMemGetInfo_v2(OUT, OUT) == (0, 8 * MiB)
    assert cuda.status.cuMemAlloc_v2(OUT, 4) == Status.OUT_OF_MEMORY
    assert cuda.status.cuMemHostAlloc(OUT, 4, 0) == Status.OUT_OF_MEMORY
    assert cuda.start(device=1).cuMemGetInfo_v2(OUT, OUT) == (8 * MiB, 8 * MiB)
    cuda.free(data)
    cuda.cuMemRelease(handle)
    assert (cuda.counter("device_bytes"), cuda.counter("device_peak")) == (0, 8 * MiB)


def test_traffic_is_counted_by_where_the_bytes_are(cuda):
    device = cuda.reserve(4 * MiB)
    host = device + 2 * MiB
    cuda.map(device, 2 * MiB, cuda.create(2 * MiB))
    cuda.map(host, 2 * MiB, cuda.create(2 * MiB, abi.HOST_NUMA))
    cuda.cuMemcpyDtoD_v2(host, device, 100)
    cuda.cuMemcpyDtoD_v2(device, host, 20)
    cuda.add(device, 3 * MiB, 1)
    cuda.record()
    cuda.synchronize()
    expected = {"copied_to_host": 100, "copied_to_device": 20, "bus_bytes": 2 * MiB}
    expected |= {"kernels": 1, "event_records": 1, "context_syncs": 1}
    assert {name: cuda.counter(name) for name in expected} == expected
    cuda.reset_counters()
    assert (cuda.counter("bus_bytes"), cuda.counter("host_peak")) == (0, 2 * MiB)


def test_device_memory_is_in_no_rss(cuda):
    before = psutil.Process().memory_info().rss
    cuda.fill(cuda.alloc(128 * MiB), 128 * MiB, 1)
    cuda.synchronize()
    assert psutil.Process().memory_info().rss - before < 32 * MiB


@pytest.mark.environment(SIM_DEVICE_COUNT=0, SIM_DRIVER_VERSION=11080)
def test_an_old_driver_with_no_device(bare_cuda):
    assert bare_cuda.cuDriverGetVersion(OUT) == 11080
    assert bare_cuda.status.cuInit(0) == Status.NO_DEVICE


def locations_with_vmm(cuda):
    locations = [abi.DEVICE, abi.HOST_NUMA]
    properties = (abi.AllocationProp(type=1, location=location) for location in locations)
    return [not cuda.status.cuMemCreate(OUT, 2 * MiB, p, 0) for p in properties]


def test_vmm_can_be_switched_off(run):
    assert run(locations_with_vmm, env={"SIM_VMM": 0}).value == [False, False]
    assert run(locations_with_vmm, env={"SIM_HOST_NUMA": 0}).value == [True, False]


@pytest.mark.environment(SIM_IGNORE_CALLBACK_CHANGES=1)
def test_a_callbacks_changes_can_be_ignored(cuda):
    def handler(call):
        OUT.from_address(call.params + 8).value = 0
        call.status[0] = Status.UNKNOWN

    with cupti.subscribed(handler, "cuMemAlloc_v2"):
        cuda.alloc(MiB)
    assert cuda.counter("device_bytes") == MiB


@pytest.mark.environment(SIM_CUPTI_TAKEN=1)
def test_cupti_can_be_taken_already(cuda):
    multiple_subscribers = 39
    assert cupti.library().cuptiSubscribe(OUT, cupti.Callback(print), None) == multiple_subscribers


def test_a_mistyped_variable_stops_the_program(run):
    program = "from support.cuda import Cuda; Cuda().start()"
    outcome = run(program, env={"SIM_DEVICE_MEMORY": "8MB"}, check=False)
    assert outcome.returncode and "cannot read SIM_DEVICE_MEMORY=8MB" in outcome.stderr


def test_threads_that_page_at_once_keep_their_bytes_and_leak_nothing(cuda):
    size = 2 * MiB

    def page(seed):
        choose, stream, base = random.Random(seed), cuda.stream(), cuda.reserve(2 * size)
        handle = cuda.create(size)
        cuda.map(base, size, handle)
        cuda.fill(base, size, seed, stream)
        for _ in range(12):
            cuda.cuMemRelease(handle)
            handle = cuda.create(size, choose.choice([abi.DEVICE, abi.HOST_NUMA]))
            cuda.map(base + size, size, handle)
            cuda.cuMemcpyAsync(base + size, base, size, stream)
            cuda.cuEventSynchronize(cuda.record(stream))
            cuda.cuMemUnmap(base, 2 * size)
            cuda.map(base, size, handle)
            cuda.add(base, size, 1, stream)
            cuda.free(cuda.alloc(4096))
        wrong = cuda.mismatches(base, size, seed + 12, stream)
        cuda.cuMemUnmap(base, size)
        cuda.cuMemRelease(handle)
        return wrong

    cuda.kernel("fill")
    with ThreadPoolExecutor(4, initializer=cuda.start) as pool:
        assert list(pool.map(page, range(4))) == [0] * 4
    assert cuda.counter("device_bytes") == 0
