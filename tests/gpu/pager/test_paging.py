"""Data keeps its bytes through all three tiers, inside the budgets, with little traffic."""

import pytest
from support.cuda import MiB, pattern
from support.paging import Arrays, settle, start

import oversub


@pytest.mark.both_drivers
def test_data_that_fits_never_moves(cuda):
    start(device="64M")
    arrays = Arrays(cuda, count=4, size=8 * MiB)
    arrays.update_all()
    arrays.check_all()
    stats = oversub.stats()
    assert stats.moved.to_host == stats.moved.to_device == stats.stalled_seconds == 0
    assert stats.allocated == 32 * MiB


@pytest.mark.both_drivers
def test_updates_survive_the_host_tier(cuda):
    start(device="32M")
    arrays = Arrays(cuda, count=12, size=8 * MiB)
    for _ in range(3):
        arrays.update_all()
    arrays.check_all()
    stats = settle()
    assert stats.moved.to_host >= 3 * 64 * MiB
    assert stats.moved.to_spill == 0
    assert stats.device.peak <= 32 * MiB


@pytest.mark.both_drivers
def test_updates_survive_the_spill_file(cuda):
    start(device="32M", host_room=64 * MiB, kernels_of=cuda)
    arrays = Arrays(cuda, count=24, size=8 * MiB)
    for _ in range(2):
        arrays.update_all()
    arrays.check_all()
    stats = settle()
    assert stats.moved.to_spill >= 96 * MiB
    assert stats.moved.from_spill >= 96 * MiB
    assert stats.device.peak <= 32 * MiB


@pytest.mark.both_drivers
@pytest.mark.maps_host
def test_an_array_larger_than_the_gpu_is_read_over_the_bus(cuda):
    start(device="32M")
    arrays = Arrays(cuda, count=1, size=100 * MiB)
    arrays.update_all()
    arrays.check_all()
    assert settle().device.peak <= 32 * MiB


@pytest.mark.both_drivers
@pytest.mark.maps_host
def test_copies_of_any_size_go_in_pieces(cuda):
    start(device="16M")
    size = 50 * MiB + 12
    first, second = cuda.alloc(size), cuda.alloc(size)
    data = pattern(size // 4, seed=7)
    cuda.upload(first, data)
    cuda.cuMemcpyDtoD_v2(second, first, size)
    cuda.cuMemsetD8_v2(first + 1, 9, size - 2)
    assert cuda.download(second, size) == data
    assert cuda.download(first, size) == data[:1] + b"\x09" * (size - 2) + data[-1:]


@pytest.mark.both_drivers
def test_a_loop_keeps_a_part_resident_and_writes_nothing_back(cuda):
    start(device="64M")
    arrays = Arrays(cuda, count=24, size=4 * MiB)
    for _ in range(5):
        arrays.check_all()
    before = settle().moved
    for _ in range(4):
        arrays.check_all()
    after = settle().moved
    # Least-recently-used eviction would load all 96 MiB in each pass.
    assert (after.to_device - before.to_device) / 4 <= 64 * MiB
    assert (after.to_host - before.to_host) / 4 <= 8 * MiB


@pytest.mark.both_drivers
@pytest.mark.parametrize("kernel", ["negate", "add"])
def test_a_change_is_never_taken_for_clean(cuda, kernel):
    start(device="32M")
    size = 8 * MiB
    array = cuda.alloc(size)
    cuda.fill(array, size, seed=1)
    oversub.evict(Arrays.view(array, size))
    expected = bytearray(pattern(size // 4, seed=1))
    assert cuda.download(array, size) == expected
    if kernel == "negate":
        cuda.launch("negate", array, size // 4)
    else:
        cuda.launch("add", array + size - 4, 1, 1)
    expected = cuda.download(array, size)
    oversub.evict(Arrays.view(array, size))
    assert cuda.download(array, size) == expected != pattern(size // 4, seed=1)
