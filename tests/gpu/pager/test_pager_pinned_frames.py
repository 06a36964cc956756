"""Paging through ordinary pinned memory, where the driver cannot map host memory for kernels."""

import os

import pytest
from support.abi import Status
from support.cuda import OUT, CudaError, MiB
from support.paging import Array, Arrays, evicted, said, settle, start

import oversub
from oversub._native import gpu, host

HIDDEN = {"hide": "host_mapping"}


def through_all_tiers(cuda):
    start(device="16M", host_room=32 * MiB)
    arrays = Arrays(cuda, count=20, size=4 * MiB)
    arrays.update_all()
    arrays.check_all()
    stats = settle()
    assert not gpu.maps_host() and "see `oversub doctor`" in said()
    assert stats.moved.from_spill > 0 and stats.host.peak <= stats.host.limit


@pytest.mark.parametrize(
    "env",
    [
        {"SIM_DRIVER_VERSION": 12000},
        {"SIM_DRIVER_VERSION": 12020, "SIM_HOST_NUMA": 0},
        {"SIM_DRIVER_VERSION": 12080, "SIM_REFUSED_NODES": 2**64 - 1},
    ],
    ids=["no such location", "driver 535", "default Docker"],
)
def test_data_reaches_the_disk(run, env):
    run(through_all_tiers, env=env)


@pytest.mark.both_drivers
def test_frames_count_once_and_are_given_back(cuda):
    start(device="16M", **HIDDEN)
    Array(cuda).check()
    before = host.observe()
    arrays = evicted(cuda, 24)
    held = host.observe()
    assert held.charged_to_cgroup >= 96 * MiB and held.anonymous - before.anonymous < 32 * MiB
    assert abs(oversub.stats().breakdown[-1].parts[-1].size) < 16 * MiB
    for array in arrays:
        array.free()
    assert host.observe().charged_to_cgroup <= 8 * MiB


@pytest.mark.both_drivers
def test_a_small_kernel_gets_its_operand_on_the_gpu(cuda):
    start(device="64M", **HIDDEN)
    [array] = evicted(cuda, size=32 * MiB)
    cuda.launch("add", array.pointer, 1, 0, grid=1, block=1)
    assert settle().moved.to_device == array.size
    array.check()


def test_one_array_must_fit_on_the_gpu_unless_it_is_tiled(cuda):
    start(device="16M", **HIDDEN)
    assert cuda.status.cuMemAlloc_v2(OUT, 32 * MiB) == Status.OUT_OF_MEMORY
    refusal = gpu.take_refusal()
    assert (
        "one array must fit in GPU memory" in refusal and "Raise --device-budget, or let" in refusal
    )

    gpu.allow_oversized(True)
    large, data = cuda.alloc(32 * MiB), os.urandom(32 * MiB)
    assert gpu.exceeds_memory() and gpu.operand_capacity() <= 16 * MiB
    cuda.upload(large, data)
    assert cuda.download(large, len(data)) == data


def test_operands_past_the_gpu_are_an_explained_error(cuda):
    start(device="16M", stall_timeout=6, **HIDDEN)
    gpu.allow_oversized(True)
    with pytest.raises(CudaError):
        Array(cuda, 32 * MiB)
    assert "they must fit in GPU memory" in said()


def test_static_placement_has_only_the_gpu(cuda):
    start(device="16M", placement="static", **HIDDEN)
    arrays = [Array(cuda, seed=seed) for seed in range(3)]
    assert cuda.status.cuMemAlloc_v2(OUT, 4 * MiB) == Status.OUT_OF_MEMORY
    assert "let kernels use host memory" in gpu.take_refusal()
    for array in arrays:
        array.check()


def test_a_forked_child_has_none_of_the_frames(cuda):
    start(device="16M", **HIDDEN)
    arrays = evicted(cuda, 24)
    if not (child := os.fork()):
        os._exit(host.observe().charged_to_cgroup < 96 * MiB or host.usage().host.own > 96 * MiB)
    assert os.waitpid(child, 0)[1] == 0
    arrays[0].check()


def test_what_is_kept_may_fill_the_gpu_since_it_has_no_other_place(cuda):
    start(device="16M", **HIDDEN)
    *arrays, too_many = evicted(cuda, 4)
    for array in arrays:
        oversub.keep(array)
    with pytest.raises(MemoryError, match=r"must fit in GPU memory.*Up to 2 MiB would fit"):
        oversub.keep(too_many)
    assert settle().device.used >= 12 * MiB
