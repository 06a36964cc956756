"""The breakdown adds up to what NVML says, and to the host budget's count."""

import ctypes
import dataclasses

import pytest
from support import fake_cupy
from support.attribution import (
    FakeTorch,
    here,
    load_nvml,
    new_segment,
    parts_of,
    sizes_of,
    treat_the_helpers_as_a_library,
)
from support.cuda import OUT, MiB, Statuses
from support.paging import Arrays, settle, start

import oversub
from oversub._native import attribution

CONTEXT = 100 * MiB
THREADS = 4096
STACK = 1024 * THREADS
DEEP_KERNEL = b""".version 8.0
.visible .entry add(.param .u64 data, .param .u64 count, .param .u32 value) {
  .local .b8 frame[8192];
}"""


@pytest.fixture
def cudnn(build_library):
    return build_library("native/library.cpp", "libcudnn_ops.so.9")


def gpu():
    return oversub.stats().breakdown[0]


@pytest.mark.parametrize("pid_offset", [0, 5000], ids=["host", "container"])
def test_nothing_remains_when_every_part_is_known(bare_cuda, nvml, cudnn, pid_offset):
    cupy = fake_cupy.install(bare_cuda)
    load_nvml(nvml, other_size=300 * MiB, pid_offset=pid_offset)
    oversub.start(observe=True)
    bare_cuda.start()
    _live = cupy.cuda.get_allocator()(10 * MiB)
    cupy.cuda.get_allocator()(6 * MiB)
    Statuses(ctypes.CDLL(cudnn)).make_workspace(OUT, 4 * MiB)

    assert (gpu().used, gpu().total, gpu().source) == (420 * MiB, 2048 * MiB, "nvidia-smi")
    assert sizes_of(gpu()) == {
        "live arrays": 10 * MiB,
        "pool caches": 6 * MiB,
        "cuDNN": 4 * MiB,
        "kernels' stack": STACK,
        "rest of the context": CONTEXT - STACK,
        "other processes": 300 * MiB,
    }
    parts = parts_of(gpu())
    assert "process 77 has 300 MiB" in parts["other processes"].detail
    assert parts["live arrays"].basis == "measured" and parts["kernels' stack"].basis == "estimated"


def test_what_cannot_be_told_apart_is_left_in_the_remainder(cuda, nvml):
    load_nvml(nvml, other_size=300 * MiB, lists_processes=0)
    oversub.start(observe=True)
    cuda.alloc(8 * MiB)
    assert sizes_of(gpu()) == {
        "live arrays": 8 * MiB,
        "kernels' stack": STACK,
        "remainder": 300 * MiB + CONTEXT - STACK,
    }
    assert gpu().parts[-1].detail.startswith("the rest of the context, other processes")


def test_estimates_that_are_too_high_show_as_a_negative_remainder(cuda):
    oversub.start(observe=True)
    if gpu().source == "nvidia-smi":
        pytest.fail("NVML claims to know the simulated GPU")
    assert sizes_of(gpu()) == {"kernels' stack": STACK, "remainder": -STACK}
    assert "-4 MiB  remainder" in str(gpu())


def test_the_kernel_that_grew_the_stack_is_named(cuda, nvml):
    treat_the_helpers_as_a_library()
    load_nvml(nvml)
    start(device="64M")
    data = cuda.alloc(4 * MiB)
    deep = cuda.cuModuleGetFunction(OUT, cuda.cuModuleLoadData(OUT, DEEP_KERNEL), b"add")
    cuda.fill(data, MiB, seed=1)
    before = sizes_of(gpu())
    cuda.launch(deep, data, 1, 1)
    cuda.add(data, MiB, 1)
    stack = parts_of(gpu())["kernels' stack"]
    assert stack.detail.endswith(f"because of the kernel add, at {here(-3)}")
    assert sizes_of(gpu()) == before | {"kernels' stack": 8192 * THREADS}


def test_an_enlarged_heap_is_counted_once_the_driver_has_taken_it(cuda, nvml):
    load_nvml(nvml)
    oversub.start(observe=True)
    heap = parts_of(gpu())["device heap"]
    assert (heap.size, heap.detail) == (0, "8 MiB once a kernel calls malloc")
    cuda.cuCtxSetLimit(2, 72 * MiB)  # The simulated driver takes only the increase.
    assert "loaded code" not in sizes_of(gpu()) and sizes_of(gpu())["device heap"] == 64 * MiB


def test_paged_memory_counts_where_it_is(cuda, nvml):
    load_nvml(nvml)
    start(device="16M", host_room=64 * MiB)
    arrays = Arrays(cuda, count=10, size=4 * MiB)
    for pointer in arrays.pointers[2:]:
        oversub.evict(Arrays.view(pointer, arrays.size))
    for pointer in arrays.pointers[:2]:
        oversub.keep(Arrays.view(pointer, arrays.size))
    device, host = settle().breakdown
    live = parts_of(device)["live arrays"]
    assert 8 * MiB <= live.size <= 16 * MiB
    assert live.size + sizes_of(host)["paged GPU data"] >= 40 * MiB
    assert live.detail == f"{40 - live.size // MiB} MiB more is off the GPU"
    assert abs(device.parts[-1].size - (CONTEXT - STACK)) <= 4 * MiB


def test_a_pools_cache_and_its_fragments_are_told_from_live_arrays(cuda, torch_library):
    torch = FakeTorch(torch_library)
    start(device="128M")
    split, _whole, small = (new_segment(torch, size * MiB) for size in (20, 30, 2))
    torch.pool.report(split + 4 * MiB, 5 * MiB)
    torch.pool.report(small, MiB)
    parts = parts_of(gpu())
    assert (parts["live arrays"].size, parts["pool caches"].size) == (6 * MiB, 46 * MiB)


@pytest.mark.environment(SIM_DEVICE_COUNT=3)
def test_a_stray_context_is_found_and_none_is_made(cuda, nvml):
    treat_the_helpers_as_a_library()
    load_nvml(nvml)
    start(device="64M")
    cuda.cuDevicePrimaryCtxRetain(OUT, 2)
    opened_at = here(-1)
    cuda.alloc(4 * MiB)
    used, stray, host = oversub.stats().breakdown
    assert (used.device, stray.device, host.device) == (0, 2, None)
    assert sizes_of(stray) == {"stray context": CONTEXT}
    assert f"opened at {opened_at}" in stray.parts[0].detail
    assert cuda.cuDevicePrimaryCtxGetState(1, OUT, OUT)[1] == 0


@pytest.mark.environment(SIM_DEVICE_COUNT=2)
def test_each_gpu_has_its_own_figures_and_holders(cuda):
    start(device="64M")
    cuda.alloc(4 * MiB)
    cuda.start(device=1).alloc(10 * MiB)
    stats = oversub.stats()
    assert {number: tier.used // MiB for number, tier in stats.devices.items()} == {0: 6, 1: 12}
    assert [sizes_of(each)["live arrays"] for each in stats.breakdown[:2]] == [4 * MiB, 10 * MiB]
    assert [(each.device, each.size) for each in stats.holders] == [(1, 10 * MiB), (0, 4 * MiB)]
    assert "GPU 1  12 MiB of 64 MiB" in str(stats)


def test_stats_neither_starts_cuda_nor_nvml_until_it_must(bare_cuda, nvml):
    starts = load_nvml(nvml)
    start(device="64M")
    assert [each.title for each in oversub.stats().breakdown] == ["Host"]
    assert bare_cuda.counter("cuInit") == 0
    bare_cuda.start().alloc(4 * MiB)
    stats = oversub.stats()
    assert set(dataclasses.asdict(stats)) >= {"device", "host", "spill", "allocated", "moved"}
    assert starts.value == 0
    assert stats.breakdown is stats.breakdown and starts.value == 1


def test_the_host_adds_up_to_the_budgets_count(cuda):
    start(device="16M")
    before = sizes_of(oversub.stats().breakdown[-1])
    cuda.pinned(24 * MiB)
    _objects = [bytes([index % 256]) * 1000 for index in range(30000)]
    stats = oversub.stats()
    host = stats.breakdown[-1]
    after = sizes_of(host)
    assert after["pinned by the program"] == 24 * MiB
    assert 28 * MiB < after["other heap"] - before["other heap"] < 36 * MiB
    assert abs(host.used - stats.host.used) < 2 * MiB > abs(host.parts[-1].size)


def test_printed_stats_have_the_budgets_the_breakdowns_and_the_holders(cuda, nvml):
    treat_the_helpers_as_a_library()
    load_nvml(nvml)
    start(device="64M")
    cuda.alloc(12 * MiB)
    budgets, device, host, holders = str(oversub.stats()).split("\n\n")
    assert "GPU  14 MiB of 64 MiB, peak 14 MiB" in budgets
    assert device.startswith("GPU 0 (Simulated GPU): ") and host.startswith("Host: ")
    assert "      12 MiB  live arrays              measured\n" in device
    assert holders.endswith(f"12 MiB  allocations by the program (1), at {here(-5)}")


def test_an_observed_process_reports_its_peak_after_the_context_has_gone(cuda):
    assert attribution.closing_report().count("live arrays") == 0
    oversub.start(observe=True)
    kept = cuda.alloc(8 * MiB)
    cuda.free(cuda.alloc(32 * MiB))
    cuda.free(kept)
    cuda.cuDevicePrimaryCtxReset_v2(0)
    assert "40 MiB  live arrays" in attribution.closing_report()
