"""Static placement, by choice or because the hook is not to be had."""

import pytest
from support.abi import Status
from support.cuda import OUT, MiB
from support.paging import Array, Arrays, said, settle, start

import oversub
from oversub._native import gpu

WITHOUT_THE_HOOK = [
    pytest.param(reason, id=name, marks=pytest.mark.environment(**{name: value}))
    for name, value, reason in [
        ("SIM_CUPTI_TAKEN", 1, "CUPTI"),
        ("SIM_IGNORE_CALLBACK_CHANGES", 1, "does not let CUPTI answer"),
        ("CUDA_INJECTION64_PATH", "libm.so.6", "a profiler holds CUPTI"),
        ("OVERSUB_CUPTI_LIBRARY", "/nowhere/libcupti.so", "CUPTI"),
    ]
]


@pytest.mark.both_drivers
@pytest.mark.maps_host
def test_static_memory_never_moves_and_overflows_to_the_host(cuda):
    start(device="16M", placement="static")
    arrays = Arrays(cuda, count=8, size=4 * MiB)
    oversub.evict(Arrays.view(arrays.pointers[0], arrays.size))
    oversub.prefetch(Arrays.view(arrays.pointers[-1], arrays.size))
    arrays.update_all()
    arrays.check_all()
    stats = settle()
    assert stats.moved.to_device == stats.moved.to_host == stats.stalled_seconds == 0
    assert stats.device.peak <= 16 * MiB


def test_static_memory_is_refused_past_both_budgets_and_comes_back(cuda):
    start(device="16M", host_room=32 * MiB, placement="static")
    arrays, pointer = [], OUT()
    while cuda.status.cuMemAlloc_v2(pointer, 4 * MiB) == Status.SUCCESS:
        arrays.append(Array(cuda, pointer=pointer.value))
    assert "--host-budget" in gpu.take_refusal()
    for array in arrays:
        array.check()
        array.free()
    assert settle().spill.peak == 0
    assert cuda.counter("device_bytes") + cuda.counter("host_bytes") < 4 * MiB


@pytest.mark.environment(SIM_DEVICE_MEMORY="64M")
@pytest.mark.maps_host
def test_static_memory_goes_to_the_host_if_someone_else_fills_the_gpu(cuda):
    start(device="64M", placement="static")
    cuda.alloc(2 * MiB)
    cuda.create(56 * MiB)
    Array(cuda, 16 * MiB).check()


@pytest.mark.parametrize("reason", WITHOUT_THE_HOOK)
@pytest.mark.maps_host
def test_without_the_hook_adapters_place_memory_and_that_is_said_once(cuda, reason):
    start(device="16M", host_room=40 * MiB, quiet=True)
    assert gpu.needs_adapters() and gpu.needs_adapters()
    [line] = said().splitlines()
    assert reason in line and "placed statically" in line

    arrays = [Array(cuda, seed=seed, pointer=gpu.allocate_unhooked(4 * MiB)) for seed in range(8)]
    assert gpu.allocate_unhooked(64 * MiB) == 0
    assert "--host-budget" in gpu.take_refusal()
    own = Array(cuda)  # The driver's, and not disturbed.
    assert not gpu.free_unhooked(own.pointer)
    for array in arrays:
        array.add()  # There are no fences, and the free must wait all the same.
        assert gpu.free_unhooked(array.pointer)
    own.check()
    assert settle().allocated == 0


def test_with_the_hook_adapters_stay_out(cuda):
    start(device="16M")
    assert not gpu.needs_adapters()
    assert not gpu.free_unhooked(cuda.alloc(4 * MiB))
    assert said() == ""
