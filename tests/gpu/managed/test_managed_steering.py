"""Steering moves fewer bytes than the driver does alone, and ahead of their use."""

import ctypes

import pytest
from support.cuda import OUT, MiB, pattern
from support.managed import allocate_managed, on_device, start_managed
from support.paging import Array, Arrays, Background, wait_until

import oversub

SIZE = 4 * MiB
# The driver alone has all of the GPU, and steering leaves an eighth as headroom.
pytestmark = pytest.mark.environment(SIM_DEVICE_MEMORY="64M", SIM_LATENCY_US=100)
COUNTERS = ("migrated_to_device", "migrated_to_host", "bus_bytes", "managed_faults")


def loop(cuda, steered, writes, **settings):
    """The counters for one pass over 80 MiB, once the loop is under way."""
    if steered:
        start_managed(cuda, device=None, **settings)
    pointers = [None if steered else allocate_managed(cuda, SIZE) for _ in range(20)]
    arrays = [Array(cuda, SIZE, seed, pointer=each) for seed, each in enumerate(pointers)]
    total = cuda.alloc(8)
    for step in range(8):
        if step == 5:
            cuda.synchronize()
            cuda.reset_counters()
        for array in arrays:
            array.add() if writes else array.launch("sum", total)
    cuda.synchronize()
    counts = {name: cuda.counter(name) / 3 for name in COUNTERS}
    for array in arrays:
        array.check()
    return counts


@pytest.mark.parametrize("writes", [False, True], ids=["reading", "writing"])
def test_a_loop_moves_fewer_bytes_than_with_no_steering(run, writes):
    alone, steered = (run(loop, keywords={"steered": on, "writes": writes}).value for on in (0, 1))
    for name in COUNTERS[:2]:
        print(f"{name}: {alone[name] / MiB:.0f} MiB alone, {steered[name] / MiB:.0f} MiB steered")
    assert alone["migrated_to_device"] == alone["migrated_to_host"] == 80 * MiB
    assert steered["migrated_to_device"] <= 48 * MiB
    assert steered["migrated_to_host"] <= (48 if writes else 16) * MiB
    assert steered["bus_bytes"] == steered["managed_faults"] == 0


@pytest.mark.parametrize("prefetch", [False, True])
def test_what_comes_next_is_on_the_gpu_before_it_is_named(cuda, prefetch):
    start_managed(cuda, device=None, prefetch=prefetch)
    arrays = [Array(cuda, SIZE) for _ in range(20)]
    for array in arrays * 3:
        array.add()
    ready = 0
    for array in arrays:
        ready += on_device(cuda, array.pointer, SIZE) == SIZE
        array.add()
    assert ready >= 19 if prefetch else ready <= 14


def test_data_that_fits_is_placed_once_and_then_left_alone(cuda):
    start_managed(cuda)
    oversub.evict(Array(cuda, SIZE))
    cuda.reset_counters()
    arrays = Arrays(cuda, count=6, size=SIZE)
    arrays.check_all()
    assert cuda.counter("managed_faults") == cuda.counter("migrated_to_host") == 0
    cuda.reset_counters()
    arrays.update_all()
    for name in ("cuMemPrefetchAsync_v2", "cuMemAdvise_v2", "cuStreamWaitEvent", "event_records"):
        assert cuda.counter(name) == 0


@pytest.mark.both_drivers
def test_results_and_statistics_when_it_does_not_fit(cuda):
    start_managed(cuda)
    arrays = Arrays(cuda, count=12, size=SIZE)
    for _ in range(3):
        arrays.update_all()
    arrays.check_all()
    cuda.synchronize()
    stats = oversub.stats()
    assert stats.device.peak == stats.device.limit == 32 * MiB
    assert stats.moved.to_host >= 48 * MiB
    if cuda.simulated:
        assert stats.moved.to_device == cuda.counter("migrated_to_device")
        assert stats.moved.to_host == cuda.counter("migrated_to_host")


@pytest.mark.both_drivers
def test_a_write_that_the_sample_misses_is_not_lost(cuda):
    start_managed(cuda, device="16M")
    array = Array(cuda, SIZE, seed=1)
    for _ in range(3):
        oversub.evict(array)
        array.check()
    cuda.launch("fill", array.pointer + 1000, 1, 0)
    oversub.evict(array)
    expected = pattern(SIZE // 4, seed=1)
    assert ctypes.string_at(array.pointer, SIZE) == expected[:1000] + bytes(4) + expected[1004:]
    assert not cuda.simulated or on_device(cuda, array.pointer, SIZE) == 0


def test_an_array_larger_than_the_gpu_has_its_tail_read_over_the_bus(cuda):
    start_managed(cuda, device=None)
    array = Array(cuda, 80 * MiB)
    cuda.synchronize()
    cuda.reset_counters()
    array.check()
    assert cuda.counter("bus_bytes") == 24 * MiB
    assert cuda.counter("migrated_to_device") == cuda.counter("driver_evicted") == 0


def test_a_small_kernel_does_not_fetch_a_large_array(cuda):
    start_managed(cuda, device=None)
    large, other = Array(cuda, 40 * MiB), Array(cuda, 40 * MiB)
    oversub.evict(large)
    cuda.launch("add", large.pointer, 16, 0, grid=1)
    assert on_device(cuda, large.pointer, large.size) == 0
    large.check()
    assert on_device(cuda, large.pointer, large.size) == large.size
    other.check()


@pytest.mark.both_drivers
def test_a_hidden_pointer_just_works(cuda):
    start_managed(cuda)
    hidden, table = Array(cuda, SIZE), cuda.alloc(8)
    cuda.upload(table, hidden.pointer.to_bytes(8, "little"))
    oversub.evict(hidden)
    cuda.launch("add_through_table", table, 1, hidden.words, 5)
    assert not cuda.simulated or on_device(cuda, hidden.pointer, SIZE) == SIZE
    hidden.check(added=5)


def test_hints(cuda):
    start_managed(cuda)
    array = Array(cuda, SIZE)
    oversub.evict(array)
    assert on_device(cuda, array.pointer, SIZE) == oversub.stats().device.used == 0
    Background(cuda, lambda: oversub.prefetch(array), context=0).result()
    assert on_device(cuda, array.pointer, SIZE) == SIZE
    oversub.keep(array)
    others = Arrays(cuda, count=12, size=SIZE)
    assert on_device(cuda, array.pointer, SIZE) == SIZE
    oversub.evict(array)
    assert on_device(cuda, array.pointer, SIZE) == 0
    array.check()
    others.check_all()


def test_memsets_copies_and_graphs_are_steered_but_not_captures(cuda):
    start_managed(cuda)
    first, second, stream = Array(cuda, SIZE), Array(cuda, SIZE), cuda.stream()

    def fetched_by(work):
        oversub.evict(first)
        oversub.evict(second)
        work()
        return [on_device(cuda, each.pointer, SIZE) == SIZE for each in (first, second)]

    graphs = []

    def capture():
        graphs.append(cuda.capture(stream, lambda: second.add(stream=stream)))

    assert fetched_by(capture) == [False, False]
    assert fetched_by(lambda: cuda.cuGraphLaunch(cuda.instantiate(graphs[0]), 0)) == [False, True]
    assert fetched_by(lambda: cuda.cuMemsetD8_v2(first.pointer, 0, SIZE)) == [True, False]
    assert fetched_by(lambda: cuda.cuMemsetD16_v2(second.pointer, 7, SIZE // 2)) == [False, True]
    assert all(fetched_by(lambda: cuda.cuMemcpyDtoD_v2(first.pointer, second.pointer, SIZE)))

    updated = cuda.instantiate(graphs[0])
    other = cuda.capture(stream, lambda: first.add(stream=stream))
    cuda.cuGraphExecUpdate_v2(updated, other, (OUT * 3)())
    assert fetched_by(lambda: cuda.cuGraphLaunch(updated, 0)) == [True, False]
    assert cuda.counter("managed_faults") == 0


def test_filling_one_column_does_not_fetch_all_that_it_spans(cuda):
    start_managed(cuda)
    array = Array(cuda, 4 * SIZE)
    oversub.evict(array)
    cuda.synchronize()
    moved = oversub.stats().moved.to_device
    cuda.cuMemsetD2D32_v2(array.pointer, 3 * SIZE, 0, 1, 2)
    cuda.synchronize()
    assert oversub.stats().moved.to_device == moved


def test_a_stuck_stream_delays_a_launch_but_never_holds_it(cuda):
    start_managed(cuda, device="16M", stall_timeout=0.05)
    arrays = [Array(cuda, SIZE) for _ in range(6)]
    stream, other = cuda.stream(), cuda.stream()
    cuda.synchronize()
    with cuda.blocked(stream):
        for array in arrays[:5]:
            array.add(stream=stream)
        arrays[5].add(stream=other)
        wait_until(lambda: cuda.status.cuStreamQuery(other) == 0)
    for array in arrays:
        array.check()


@pytest.mark.both_drivers
def test_threads_allocate_launch_and_free_at_once(cuda):
    start_managed(cuda, device="16M")

    def work():
        stream, kept = cuda.stream(), []
        for seed in range(8):
            kept.append(Array(cuda, SIZE, seed, stream))
            for array in kept:
                array.add(stream=stream)
            if len(kept) > 2:
                kept.pop(0).free()
        return kept

    for thread in [Background(cuda, work) for _ in range(3)]:
        for array in thread.result():
            array.check()


@pytest.mark.parametrize("call", ["cuMemPrefetchAsync_v2", "cuMemAdvise_v2", "cuEventCreate"])
def test_a_driver_that_refuses_to_be_steered_still_gives_right_answers(cuda, call):
    start_managed(cuda, device="16M")
    arrays = Arrays(cuda, count=6, size=SIZE)
    cuda.fail(call, 1, times=-1)
    for _ in range(3):
        arrays.update_all()
        arrays.check_all()
