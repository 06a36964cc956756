"""What tiling relies on in the hook and the pager."""

import ctypes

import pytest
from support.cuda import OUT, MiB
from support.paging import Array, settle, start

from oversub._native import gates, gpu

pytestmark = pytest.mark.both_drivers

GRID = 256
TILE = 8 * MiB


def oversized_array(cuda, least=0):
    start(device="32M", host_room=48 * MiB, stall_timeout=8, kernels_of=cuda)
    gpu.allow_oversized(True)
    cuda.alloc(2 * MiB)
    size = max((gpu.operand_capacity() // TILE + 3) * TILE, least)
    tries = []

    def allocate(way):
        tries.append(way)
        return cuda.alloc(size)

    array = gates.gate(lambda: allocate("plain"), lambda: allocate("tiled"), False)()
    assert tries == ["plain", "tiled"] and gpu.exceeds_memory()
    return array, size


@pytest.mark.maps_host
def test_declared_tiles_of_an_oversized_array_fit(cuda):
    array, size = oversized_array(cuda)
    assert gpu.allocation_of(array + TILE) == (array, size)
    errors = cuda.pinned(8)
    for kernel, extra in ("fill", ()), ("check", (errors,)):
        for tile in range(array, array + size, TILE):
            assert gpu.declare([(tile, TILE)], True) == 0
            cuda.launch(kernel, tile, TILE // 4, tile // TILE % 1000, *extra, grid=GRID)
    assert gpu.declare([], False) == 0
    cuda.synchronize(0)
    assert ctypes.c_uint64.from_address(errors).value == 0
    assert 0 < gpu.spilled([(array, size)]) < gpu.footprint([(array, size)]) == size
    assert settle().moved.from_spill > 0


def test_a_guarded_launch_that_is_too_large_is_cancelled_harmlessly(cuda):
    array, size = oversized_array(cuda)
    gpu.declare([], True)
    cuda.launch("fill", array, size // 4, 0, grid=GRID)
    assert gpu.declare([(array, 0)], True) == size
    cuda.launch("fill", array, 0, 0, grid=GRID)  # a bystander's address names nothing
    assert gpu.declare([], False) == 0
    cuda.synchronize(0)


def test_a_stale_address_of_a_huge_array_names_nothing(cuda):
    array, _ = oversized_array(cuda, least=128 * MiB)
    gpu.declare([], True)
    cuda.launch("fill", array, 0, 0, grid=GRID)
    assert gpu.declare([], False) == 0
    cuda.synchronize(0)


@pytest.mark.parametrize(("device", "is_loaded"), [("200M", False), ("400M", True)])
@pytest.mark.maps_host
def test_a_bystander_is_loaded_only_if_it_could_be_a_workspace(cuda, device, is_loaded):
    start(device=device)
    array = Array(cuda, 128 * MiB)
    gpu.evict(array.pointer, array.size)
    before = settle().moved.to_device
    gpu.declare([], True)
    array.add()
    assert gpu.declare([], False) == 0
    assert (settle().moved.to_device > before) == is_loaded
    array.check()


def test_a_huge_result_of_the_operation_itself_is_no_bystander(cuda):
    _, size = oversized_array(cuda, least=128 * MiB)
    gpu.declare([], True)
    cuda.launch("fill", cuda.alloc(size), size // 4, 0, grid=GRID)
    assert gpu.declare([], False) == size


@pytest.mark.maps_host
def test_half_of_a_pointer_beside_an_integer_names_no_large_array(cuda):
    start(device="32M")
    pointers = [cuda.alloc(size * MiB) for size in (4, 200, 4, 300)]
    for pointer in pointers:
        for integer in 0, 1, 2**20, 2**31 - 1:
            assert gpu.allocation_of(pointer >> 32 << 32 | integer)[1] <= 4 * MiB


@pytest.mark.maps_host
def test_only_gates_that_reread_are_diverted_while_an_operation_may_exceed_the_gpu(cuda):
    start(device="32M", host_room=256 * MiB)
    inner = gates.gate(lambda: "plain", lambda: "tiled", True)
    product = gates.gate(lambda: "plain", inner, True, rereads=True)
    cuda.alloc(10 * MiB)
    assert (product(), inner()) == ("plain", "plain")
    others = [cuda.alloc(4 * MiB) for _ in range(8)]
    assert (product(), inner()) == ("tiled", "plain")

    stream = cuda.stream()
    cuda.cuStreamBeginCapture_v2(stream, 2)
    assert product() == "plain"
    cuda.cuStreamEndCapture(stream, OUT)
    assert product() == "tiled"
    for each in others:
        cuda.cuMemFree_v2(each)
    assert product() == "plain"


@pytest.mark.maps_host
def test_many_small_arrays_divert_nothing(cuda):
    start(device="32M", host_room=256 * MiB)
    for _ in range(16):
        cuda.alloc(4 * MiB)
    assert gates.gate(lambda: "plain", lambda: "tiled", True, rereads=True)() == "plain"
