"""CuPy's features while data is paged."""

import cupy as cp
import cupy_kit as kit
import shared_features as shared
from cupy_kit import reset  # noqa: F401 (the runner calls it)
from shared_features import BLOCK, Ballast, holds, paging


def case_pool_statistics():
    pool = cp.get_default_memory_pool()
    before = pool.used_bytes()
    with paging():
        arrays = [kit.full(BLOCK, i) for i in range(12)]
        assert all(holds(array, i) for i, array in enumerate(arrays))
    assert pool.total_bytes() >= pool.used_bytes() == before + 12 * BLOCK
    del arrays
    assert pool.used_bytes() == before


def case_streams_ordered_by_events():
    producer, consumer = (cp.cuda.Stream(non_blocking=True) for _ in range(2))
    with paging():
        arrays = [kit.full(BLOCK, i) for i in range(12)]
        total = kit.full(BLOCK, 0)
        kit.synchronize()
        for _ in range(3):
            for array in arrays:
                with producer:
                    array += 1
                consumer.wait_event(producer.record())
                with consumer:
                    total += array
            producer.wait_event(consumer.record())
        kit.synchronize()
    assert holds(total, sum(i + turn for i in range(12) for turn in (1, 2, 3)))


def case_a_stream_is_destroyed_with_work_in_flight():
    with paging():
        arrays = [kit.full(BLOCK, i) for i in range(12)]
        kit.synchronize()
        for array in arrays:
            with cp.cuda.Stream(non_blocking=True):
                for _ in range(20):
                    array += 1
        kit.synchronize()
    assert all(holds(array, i + 20) for i, array in enumerate(arrays))


def case_graph():
    x, y, copy = kit.full(BLOCK, 1), kit.full(BLOCK, 0), kit.full(BLOCK, 0)
    y += x  # compiles the kernel
    ballast = Ballast(kit)
    ballast.sweep(x, y, copy)
    kit.synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y += x
        copy.data.copy_from_device_async(y.data, y.nbytes, stream)
        graph = stream.end_capture()
        with paging():
            for _ in range(3):
                ballast.sweep(x, y, copy)
                graph.launch(stream)
        stream.synchronize()
    assert holds(y, 4) and holds(copy, 4)
    ballast.check()


def case_evicted_memory_is_still_device_memory():
    x = kit.full(BLOCK, 3)
    with paging():
        Ballast(kit).sweep(x)
    attributes = cp.cuda.runtime.pointerGetAttributes(x.data.ptr + 4096)
    assert attributes.type == cp.cuda.runtime.memoryTypeDevice
    assert attributes.devicePointer == x.data.ptr + 4096
    assert holds(cp.from_dlpack(x), 3)


def case_emptying_the_pool_returns_memory():
    shared.emptying_the_pool_returns_memory(kit)


def case_the_driver_gets_freed_memory_back():
    shared.the_driver_gets_freed_memory_back(kit)


def case_evict_then_prefetch():
    shared.evict_then_prefetch(kit)


def case_kept_data_stays_on_the_gpu():
    shared.kept_data_stays_on_the_gpu(kit)


def case_threads_page_at_once():
    shared.threads_page_at_once(kit)


def case_random_allocations_keep_their_data():
    shared.random_allocations_keep_their_data(kit)


def case_a_request_past_every_tier_is_refused():
    shared.a_request_past_every_tier_is_refused(kit)


def case_a_tiny_array_does_not_pin_a_freed_block():
    shared.a_tiny_array_does_not_pin_a_freed_block(kit)


def case_holes_serve_larger_requests():
    shared.holes_serve_larger_requests(kit)


def case_out_of_memory_explains_itself():
    shared.out_of_memory_explains_itself(kit)
