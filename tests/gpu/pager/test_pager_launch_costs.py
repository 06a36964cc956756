"""Launches are timed, and those that touch little of a large array leave it where it is."""

import itertools

import pytest
from support.cuda import MiB
from support.paging import Array, Arrays, settle, start

pytestmark = [
    pytest.mark.maps_host,
    pytest.mark.environment(SIM_BUS_SPEED="512M", SIM_LATENCY_US=0),
]

SIZE = 64 * MiB
FEW = 1024  # words
# So many threads that nothing but its time shows how little a launch touches.
WIDE = 65536


class Tables:
    """Three arrays, of which the GPU holds fewer than two."""

    def __init__(self, cuda):
        start(device="120M", chunk_size="8M")
        self.cuda = cuda
        self.arrays = [Array(cuda, SIZE, seed=index) for index in range(3)]
        self.pointers = cuda.alloc(8)

    def directly(self, array, words):
        self.cuda.launch("add", array.pointer, words, 0, grid=WIDE)

    def through_a_table(self, array, words):
        self.cuda.cuMemsetD8_v2(self.pointers, 0, 8)
        self.cuda.launch("build_table", self.pointers, 1, array.pointer, 0, grid=1)
        self.cuda.launch("add_through_table", self.pointers, 1, words, 0, grid=Arrays.GRID)

    def traffic(self, work):
        """Bytes loaded, and bytes that kernels sent over the bus."""
        before = settle().moved.to_device
        self.cuda.reset_counters()
        work()
        return settle().moved.to_device - before, self.cuda.counter("bus_bytes")

    def round(self, way, words):
        for array in self.arrays:
            getattr(self, way)(array, words)
            self.cuda.synchronize()

    def rounds_until(self, condition, way, words, most):
        rounds = (self.traffic(lambda: self.round(way, words)) for _ in range(most))
        return any(itertools.starmap(condition, rounds))


def loads_nothing(loaded, _):
    return loaded == 0


def reads_little_over_the_bus(_, over_the_bus):
    return over_the_bus < SIZE // 8


@pytest.mark.parametrize("way", ["directly", "through_a_table"])
def test_launches_that_touch_little_stop_loading_their_arrays(cuda, way):
    tables = Tables(cuda)
    assert tables.rounds_until(loads_nothing, way, FEW, most=40)
    loaded, _ = tables.traffic(lambda: [tables.round(way, FEW) for _ in range(20)])
    assert loaded < SIZE
    for array in tables.arrays:
        array.check()


@pytest.mark.parametrize("way", ["directly", "through_a_table"])
def test_the_same_launches_are_paged_again_once_they_touch_everything(cuda, way):
    tables = Tables(cuda)
    assert tables.rounds_until(loads_nothing, way, FEW, most=40)
    assert tables.rounds_until(reads_little_over_the_bus, way, SIZE // 4, most=8)


def test_a_few_threads_that_go_through_everything_get_it_paged(cuda):
    tables = Tables(cuda)

    def narrow(array, words):
        cuda.launch("add", array.pointer, words, 0, grid=1)

    tables.narrow = narrow
    assert tables.rounds_until(reads_little_over_the_bus, "narrow", SIZE // 4, most=4)


def test_data_that_is_used_whole_takes_the_room_of_arrays_that_are_only_sampled(cuda):
    tables = Tables(cuda)
    assert tables.rounds_until(loads_nothing, "directly", FEW, most=40)
    weights = [Array(cuda, 8 * MiB) for _ in range(10)]

    def step():
        for index, weight in enumerate(weights):
            weight.add()
            tables.directly(tables.arrays[index % 3], FEW)
            cuda.synchronize()

    for _ in range(6):
        step()
    loaded, _ = tables.traffic(lambda: [step() for _ in range(4)])
    assert loaded == 0
