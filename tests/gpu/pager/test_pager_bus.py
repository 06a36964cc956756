"""Which operands are paged in, and which are read over the bus."""

import pytest
from support.cuda import MiB
from support.paging import Array, settle, start

from oversub._native import gpu

SIZE = 22 * MiB

pytestmark = pytest.mark.maps_host


def loaded_by(work):
    before = settle().moved.to_device
    work()
    return settle().moved.to_device - before


def single_passes(cuda, arrays, rounds, each=1):
    for _ in range(rounds):
        for array in arrays:
            for _ in range(each):
                array.launch("cupy_add__uint32", 1)
                array.seed += 1
            cuda.synchronize()


def sample(cuda, arrays, rounds):
    for _ in range(rounds):
        for array in arrays:
            cuda.launch("add", array.pointer, 8, 0, grid=1, block=32)
            cuda.synchronize()


def test_a_loop_of_single_passes_moves_nothing(cuda):
    start(device="50M")
    arrays = [Array(cuda, SIZE, seed=index) for index in range(5)]
    single_passes(cuda, arrays, rounds=2)
    assert loaded_by(lambda: single_passes(cuda, arrays, rounds=3)) == 0
    for array in arrays:
        array.check()


def test_passes_that_come_in_pairs_are_paged(cuda):
    start(device="50M")
    arrays = [Array(cuda, SIZE) for _ in range(5)]
    single_passes(cuda, arrays, rounds=2, each=2)
    assert loaded_by(lambda: single_passes(cuda, arrays, rounds=1, each=2)) >= 2 * SIZE


def test_streamed_data_takes_the_place_of_data_that_has_gone_cold(cuda):
    start(device="50M")
    arrays = [Array(cuda, SIZE) for _ in range(5)]
    single_passes(cuda, arrays, rounds=2)
    single_passes(cuda, arrays[:2], rounds=14)
    cuda.reset_counters()
    assert loaded_by(lambda: single_passes(cuda, arrays[:2], rounds=2)) == 0
    assert cuda.counter("bus_bytes") < MiB


def test_arrays_that_are_all_sampled_alike_stay_where_they_are(cuda):
    start(device="50M")
    arrays = [Array(cuda, SIZE) for _ in range(5)]
    sample(cuda, arrays, rounds=1)
    assert loaded_by(lambda: sample(cuda, arrays, rounds=40)) == 0


def test_an_array_that_alone_is_sampled_is_paged_in_at_last(cuda):
    start(device="50M", prefetch=False)
    first, *_ = [Array(cuda, SIZE) for _ in range(5)]
    assert loaded_by(lambda: sample(cuda, [first], rounds=8)) == 0
    assert loaded_by(lambda: sample(cuda, [first], rounds=32)) == SIZE


def test_an_allocation_that_is_left_in_place_is_used_over_the_bus(cuda):
    start(device="50M", chunk_size="8M", prefetch=False)
    first, *_, last = [Array(cuda, SIZE) for _ in range(5)]

    def use():
        first.add(1)
        cuda.cuMemcpyDtoD_v2(last.pointer, first.pointer, SIZE)
        last.seed = first.seed

    gpu.leave_in_place(first.pointer, SIZE)
    assert loaded_by(lambda: [use() for _ in range(20)]) == 0
    gpu.leave_in_place(0, 0)
    assert loaded_by(use) == SIZE
    last.check()


def test_a_streamed_block_that_is_given_a_new_array_evicts_nothing(cuda):
    start(device="50M")
    arrays = [Array(cuda, SIZE) for _ in range(5)]
    single_passes(cuda, arrays, rounds=3)
    before = settle().moved
    for seed, array in enumerate(arrays):
        gpu.BlockInUse(array.pointer, SIZE)  # The pool takes it back at once.
        # Never the array that was just filled first: two uses in a row would be paged.
        single_passes(cuda, arrays[seed + 1 :] + arrays[:seed], rounds=1)
        array.in_use = gpu.BlockInUse(array.pointer, SIZE)
        array.fill(seed)
    assert settle().moved == before
    for array in arrays:
        array.check()
